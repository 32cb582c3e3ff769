import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import RELEASE

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.report.page import report, verdict_on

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


@pytest.mark.slow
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
    flags += ["--allow-file-access-from-files", "--virtual-time-budget=60000"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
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
        ([3, 2, 1], [3, 2.5, 2.9], "Add data, or set optim.patience"),
        ([3, 2, 9], [3, 2.5, 2.9], "Lower optim.lr"),
        ([3, 2, 1], [3, 2.5, 2.2], "still falling"),
        ([3, 2, 1], [3, 2.5, 2.51], "levelled off"),
        ([3], [3], "too few"),
    ],
)
def test_overfitting_is_said_in_words(train, valid, words):
    records = [{"step": index + 1, "train/ce": train[index], "valid/ce": valid[index]} for index in range(len(train))]
    assert words in verdict_on(records)[0]


def test_a_solver_that_is_no_language_model_gets_its_own_curves_and_verdict(sampled_run):
    sampled_run.metrics.unlink()
    phases = dict.fromkeys(["time/step", "time/data_wait", "time/forward", "time/backward", "time/optimizer"], 0.25)
    for step, loss in enumerate([0.0009, 0.0004, 0.0006], 1):
        sampled_run.log({"step": step, "train/loss": 0.001 / step, "valid/loss": loss} | phases)
    page = report("run").read_text()
    assert "overfitting: validation loss was lowest at step 2 (0.0004)" in page
    assert page.count("<circle") == 6
    assert "Nats per token" not in page
    assert "A typical step took 0.25 s" in page


def test_a_run_with_nothing_logged_has_a_report_and_another_folder_is_refused(sampled_run, cli):
    sampled_run.metrics.write_text("")
    cli("report", "run", "--out", "page.html")
    assert "No loss has been logged" in Path("page.html").read_text()
    assert "not a run folder" in cli("report", ".", code=2)


@pytest.fixture
def sampled_run():
    """The release's music run, with two prompts at steps 1 to 3. Only the first comes from a clip."""
    run = RunFolder(shutil.copytree(RELEASE / "music", Path("run")))
    sound = np.sin(np.arange(2000, dtype=np.float32)) / 2
    for step in (1, 2, 3):
        run.samples.write(step, 0, "from a clip", sound, 8000)
        run.samples.write_reference(step, 0, sound, sound / 2, 8000)
        run.samples.write(step, 1, "typed", sound, 8000)
    return run


def titles_and_labels(page):
    return re.findall("<(?:h3|figcaption)>(.*?)<", page.read_text())


def test_a_prompt_from_a_clip_is_played_beside_that_clip_and_its_round_trip(sampled_run):
    steps = ["Step 1", "Step 2", "Step 3"]
    page = report("run")
    assert page == Path("run/report.html")
    assert titles_and_labels(page) == ["1. from a clip", "Real audio", "Codec round trip", *steps, "2. typed", *steps]

    shutil.rmtree("run/references")
    assert titles_and_labels(report("run")) == ["1. from a clip", *steps, "2. typed", *steps]


def test_a_checkpoint_shows_the_run_as_of_its_step(sampled_run, cli):
    sampled_run.checkpoint(2).touch()
    scores = {"brightness": 0.5}
    facts = {"step": 3, "weights": "ema", "split": "validation", "clips": 1}
    sampled_run.write_evaluation(facts | {"real": scores, "codec": scores, "model": scores})
    assert "brightness" in report("run").read_text()

    cli("report", "run", "--checkpoint", "2", "--out", "page.html")
    page = Path("page.html").read_text()
    assert "as of its checkpoint at step 2" in page
    assert "too few validation results" in page
    assert "Step 3" not in page
    assert "saved step: 2, 3" in cli("report", "run", "--checkpoint", "1", code=2)


@pytest.mark.survives_errors
def test_a_damaged_sample_is_left_out_with_a_note(sampled_run, cli):
    Path("run/samples/step_000002/0001.wav").write_bytes(b"torn")
    assert "a sample is left out" in cli("report", "run")
    assert titles_and_labels(Path("run/report.html"))[-3:] == ["2. typed", "Step 1", "Step 3"]


def test_a_report_names_no_folder_of_this_machine(trained, cli, songs):
    cli("report", trained, "--out", "page.html")
    page = Path("page.html").read_text()
    assert "train: songs" in page
    assert str(songs.parent) not in page
    assert str(trained.parent) not in page


def test_a_report_with_notes_of_ones_own_is_replaced_only_with_overwrite(cli, trained):
    command = ["report", trained, "--out", "r.html"]
    cli(*command)
    cli(*command)
    Path("r.html").write_bytes(Path("r.html").read_bytes().replace(b"</h1>", b"</h1><p>My notes</p>"))
    cli(*command, code=2)
    assert "My notes" in Path("r.html").read_text()
    cli(*command, "--overwrite")
