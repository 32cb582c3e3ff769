import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from audiotrain.report.curves import verdict

HOSTILE = "</h3><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script> {{ 7 * 7 }} 歌"
# A page beside the report, which opens it in a frame and says what the browser made of it.
PROBE = """<iframe src="run/report.html" width=1200 height=3000></iframe><pre></pre><script>
onload = async () => {
  const page = frames[0].document, all = (name) => [...page.querySelectorAll(name)];
  while (all("audio").some((one) => !one.readyState && !one.error)) await fetch("run/config.yaml");
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title, prompts: all("h3").map((one) => one.textContent), scripts: all("script").length,
    seconds: all("audio").map((one) => one.duration), widths: all("img").map((one) => one.naturalWidth),
    curve: page.querySelector("g.training").getBBox().width, text: page.body.innerText });
};</script>"""


def test_chromium_shows_curves_players_and_captions_as_text(train, cli):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    train("generate.every_steps=2", "valid.every_steps=2", f"generate.prompts={HOSTILE}")
    cli("evaluate", "run", "--scorer", "none")
    cli("report", "run")
    assert not re.search(r'(src|href)="(?!data:)', Path("run/report.html").read_text())
    Path("probe.html").write_text(PROBE)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={Path('profile').absolute()}"]
    flags += ["--allow-file-access-from-files", "--virtual-time-budget=60000", *["--no-sandbox"] * (os.geteuid() == 0)]
    page = subprocess.run(
        [browser, *flags, "--dump-dom", Path("probe.html").absolute().as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    seen = json.loads(html.unescape(re.search("<pre>(.*)</pre>", page.stdout)[1]))
    assert (seen["title"], seen["scripts"], seen["prompts"]) == ("run: audiotrain report", 0, [f"1. {HOSTILE}"])
    assert seen["seconds"] == pytest.approx([1, 1], abs=0.15)
    assert seen["widths"] == [400, 400]
    assert seen["curve"] > 300
    for words in ("overfitting", "perplexity, codebook 4", "waiting for data", "8 usable"):
        assert words in seen["text"]


@pytest.mark.parametrize(
    ("train", "valid", "words"),
    [
        ([3, 2, 1], [3, 2.5, 2.9], "is overfitting: validation loss was lowest at step 2"),
        ([3, 2, 9], [3, 2.5, 2.9], "Lower optim.lr"),
        ([3, 2, 1], [3, 2.5, 2.2], "still falling"),
        ([3, 2, 1], [3, 2.5, 2.51], "levelled off"),
        ([3], [3], "too few"),
    ],
)
def test_overfitting_is_said_in_words(train, valid, words):
    assert words in verdict(list(enumerate(train, 1)), list(enumerate(valid, 1)))[0]


def test_a_run_with_nothing_logged_has_a_report_and_another_folder_is_refused(train, cli):
    train("logging.every_steps=0", "valid.every_steps=0")
    cli("report", "run", "--out", "page.html")
    assert "No loss has been logged" in Path("page.html").read_text()
    assert "not a run folder" in cli("report", ".", code=2)
