"""The page, in real Chromium."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import corpus_at, finish, launch, tone, train_command
from playwright.sync_api import expect, sync_playwright
from scipy.signal import correlate
from serving import HOSTILE, STEREO_MELODY_MODEL, client_of, serving, spoken, write_labels

pytestmark = pytest.mark.slow

PHONE = {"width": 360, "height": 740}
MICROPHONE_RATE = 44100  # That of Chromium's fake device.
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    return path


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    texts = [HOSTILE, *(f"clip {number}" for number in range(1, 30))]
    return write_labels(tmp_path_factory.mktemp("page"), texts, [f"{0.3 + number / 50:.2f}" for number in range(30)])


@pytest.fixture(scope="module")
def server(small_voice, labels):
    with serving(small_voice, STEREO_MELODY_MODEL, labels) as started:
        yield started


@pytest.fixture
def microphone(request):
    """Chromium's flags. A test's parameter is the flags, or a function that gives the microphone's samples."""
    heard = getattr(request, "param", [])
    if not callable(heard):
        return heard
    soundfile.write("microphone.wav", heard(), MICROPHONE_RATE)
    file = f"--use-file-for-fake-audio-capture={os.path.abspath('microphone.wav')}"
    return ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream", file]


@pytest.fixture
def page(chromium, microphone):
    """No script may fail, nothing may load from elsewhere, and nothing may stick out of a phone's screen."""
    with sync_playwright() as playwright:  # For each test, since its event loop would disturb others.
        page = playwright.chromium.launch(executable_path=chromium, args=microphone).new_page(viewport=PHONE)
        page.set_default_timeout(60_000)
        failures, addresses = [], []
        page.on("pageerror", lambda error: failures.append(error))
        page.on("request", lambda request: addresses.append(request.url.removeprefix("blob:")))
        yield page
        assert not failures
        assert all(address.startswith(("http://127.0.0.1:", "data:")) for address in addresses)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert page.title() == "audiotrain"


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).first.click()


def download(page, result):
    with page.expect_download() as started:
        result.get_by_role("link", name="Download").click()
    return started.value.path()


def results(page):
    return page.get_by_role("region", name="History").get_by_role("listitem")


def plays(player):
    player.get_by_role("button", name="Play").first.click()
    expect(player.get_by_text("0:0").first).to_be_visible()


def test_speech_is_made_by_keyboard_and_made_again_after_a_reload(page, server):
    page.goto(server.url)
    expect(page.get_by_text("Nothing made yet")).to_be_visible()
    page.get_by_label("Model").focus()
    for keys in ("Tab", f"Hello {HOSTILE}", "Tab", "Tab", "b", "Tab", "ArrowRight"):
        (page.keyboard.press if keys in ("Tab", "ArrowRight") else page.keyboard.type)(keys)
    page.get_by_label("Seed").press("Enter")
    expect(results(page)).to_contain_text([HOSTILE])
    expect(results(page)).to_contain_text(["voice, step 8 · bo · 1.05×"])
    first = download(page, results(page))
    assert soundfile.info(first).duration > 0.5
    plays(results(page))

    page.reload()
    press(page, "Make again")
    expect(results(page)).to_have_count(2)
    assert download(page, results(page).first).read_bytes() == first.read_bytes()
    press(page, "Edit")
    expect(page.get_by_label("Speed")).to_have_value("1.05")


def test_music_has_its_own_controls_plays_as_it_arrives_and_stops(page, server):
    page.add_init_script(
        "const start = AudioBufferSourceNode.prototype.start; window.started = 0;"
        "AudioBufferSourceNode.prototype.start = function (at) { window.started++; start.call(this, at); };"
    )
    page.goto(server.url)
    page.get_by_label("Model").select_option("export")
    expect(page.get_by_label("Pitch")).to_have_count(0)
    page.get_by_label("Seconds").fill("120")
    press(page, "Make")
    expect(page.get_by_text("Playing as it is made")).to_be_visible()
    press(page, "Stop")
    assert page.evaluate("window.started") > 0
    expect(page.get_by_text("Stopped.")).to_be_visible()
    server.wait_until("/health", lambda health: not health["requests"])

    page.get_by_label("Seconds").fill("")
    page.get_by_label("Melody").set_input_files(tone("songs/tune.wav", 2))
    press(page, "Make")
    expect(results(page)).to_contain_text(["with a melody"])
    sound = soundfile.info(download(page, results(page)))
    assert (sound.channels, sound.duration) == (2, 2)


def test_a_refusal_and_a_lost_server_are_said(page, server):
    page.goto(server.url)
    page.get_by_label("Text", exact=True).fill("...")
    press(page, "Make")
    expect(page.get_by_text("There is nothing to say")).to_be_visible()
    page.context.set_offline(True)
    page.get_by_role("link", name="Run").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.context.set_offline(False)
    press(page, "Try again")
    expect(page.get_by_role("heading", name="Loss")).to_be_visible()


def test_a_run_shows_its_curves_and_its_checkpoints_side_by_side(page, server):
    page.goto(f"{server.url}/#run")
    expect(page.locator(".chart circle")).to_have_count(2)
    expect(page.locator(".tile > span")).to_have_text(["Real audio", "Codec alone", "Step 4", "Step 8"])
    plays(page.locator(".tile").first)
    page.get_by_label("Text to compare on").fill("Which is better?")
    press(page, "Compare")
    expect(page.locator("form .tile")).to_contain_text(["Step 4", "Step 8"])
    plays(page.locator("form .tile").last)


def test_a_run_is_followed_while_it_trains_behind_a_key(page, songs, train):
    train("optim.steps=2", "checkpoint.keep_last=null")
    shutil.rmtree("run/checkpoints")
    with serving("run", "--api-key", "secret") as server:
        page.goto(server.url)
        for key, answer in (("guess", "not accepted"), ("secret", "No samples yet")):
            page.get_by_label("API key").fill(key)
            press(page, "Continue")
            expect(page.get_by_text(answer)).to_be_visible()
        finish(
            launch(
                *train_command(songs, "run", "optim.steps=6", "generate.every_steps=3", f"generate.prompts={HOSTILE}")
            )
        )
        expect(page.locator(".tile > span")).to_have_text(["Step 3", "Step 6"])
        expect(page.get_by_text(HOSTILE)).to_be_visible()
        plays(page.locator(".tile").last)
        page.get_by_role("link", name="Data").click()
        expect(page.get_by_text("No data is being served")).to_be_visible()
        page.get_by_role("link", name="Make").click()
        expect(page.get_by_label("Artist")).to_be_visible()


def test_a_transcript_is_corrected_and_a_clip_left_out(page, server, labels):
    clips = page.get_by_role("list", name="Clips").get_by_role("listitem")
    page.goto(f"{server.url}/#data")
    expect(clips.first.get_by_label("Text")).to_have_value(HOSTILE)
    plays(clips.first)
    press(clips.first, "Leave out")
    expect(clips.first).to_contain_text("Put back")
    press(page, "Next")
    expect(page.get_by_text("26 to 30 of 30")).to_be_visible()
    page.get_by_label("Search").fill("no such words")
    expect(page.get_by_text("No clip matches")).to_be_visible()

    page.get_by_label("Search").fill("clip 17")
    expect(clips.get_by_label("Text")).to_have_value("clip 17")
    table = labels / "metadata.csv"
    table.write_bytes(table.read_bytes().replace(b"clip 17", b"theirs"))
    clips.get_by_label("Text").fill("mine")
    clips.get_by_label("Text").press("Enter")
    expect(clips).to_contain_text("now reads: theirs")
    assert b"theirs" in table.read_bytes()
    press(clips, "Save")
    expect(clips).to_contain_text("Saved.")
    texts = [clip.text for clip in corpus_at(labels).clips]
    assert (len(texts), texts[16]) == (29, "mine")


# The Record view


def speech():
    return spoken(MICROPHONE_RATE)


def recording(*arguments, port=0):
    return serving("voice", "--no-browser", *arguments, command="record", port=port)


def consent(page, url):
    page.goto(url)
    page.get_by_label("Speaker's name").fill("Ana")
    page.get_by_role("checkbox").check()
    press(page, "Agree and continue")


def read(page, seconds=5, before_stopping=lambda: None):
    expect(page.get_by_text("A take may be up to 60 s and 25 MB")).to_be_visible()
    page.keyboard.press("Space")
    expect(page.get_by_role("region", name="Recorder")).to_contain_text(re.compile(rf"0:0[{seconds}-9]\.|0:[1-5]"))
    before_stopping()
    page.keyboard.press("Space")


def share_found(saved, played):
    """The share of the saved speech that is the played samples, at their own level. A busy machine may drop blocks."""
    looped = np.tile(played, 2)
    found = []
    for piece in np.array_split(saved, len(saved) // 4410):
        if piece.std() > 0.01:
            distances = correlate(looped**2, np.ones(len(piece)), "valid") - 2 * correlate(looped, piece, "valid")
            start = distances.argmin()
            found.append(np.abs(looped[start : start + len(piece)] - piece).max() < 1e-4)
    return np.mean(found)


@pytest.mark.parametrize("microphone", [speech], indirect=True)
def test_takes_are_the_microphones_own_samples_and_outlive_the_server(page):
    Path("text.txt").write_text("Is this one fine?\nThe second one is here.\nAnd here is a third.")
    first = launch("record", "voice", "--no-browser", "--text", "text.txt", "--port", 0)
    try:
        server = client_of(first)
        consent(page, server.url)
        sentence = page.locator(".sentence")
        skipped = sentence.text_content()
        page.keyboard.press("s")
        expect(sentence).not_to_have_text(skipped)
        shown = sentence.text_content()
        read(page)
        expect(page.get_by_text("minutes in 1 take")).to_be_visible()
        expect(page.locator("code")).to_have_text(f"python -m audiotrain solver=tts/voice dset={Path.cwd()}/voice")
        page.keyboard.press("p")
        expect(page.locator(".player.playing")).to_have_count(1)
        [clip] = corpus_at("voice").clips
        saved, rate = soundfile.read(clip.path)
        assert (clip.text, rate) == (shown, MICROPHONE_RATE)
        assert share_found(saved, soundfile.read("microphone.wav")[0]) > 0.7

        page.keyboard.press("r")
        expect(sentence).to_have_text(shown)
        read(page, before_stopping=first.kill)
        expect(page.get_by_text("Your take is kept in this browser")).to_be_visible()
        assert soundfile.info(download(page, page)).duration >= 5
    finally:
        first.kill()
        first.communicate()

    page.on("dialog", lambda dialog: dialog.accept())
    page.goto("about:blank")
    with recording(port=server.port):
        page.goto(server.url)
        expect(page.get_by_role("heading", name="Last take")).to_be_visible()
        expect(sentence).not_to_have_text(re.compile(f"{re.escape(shown)}|{re.escape(skipped)}"))
    [retake] = corpus_at("voice").clips
    assert retake.text == shown
    assert retake.digest != clip.digest


def noisy_speech():
    samples = speech()
    return samples + np.random.default_rng(0).normal(0, samples.std() / 8, len(samples))


@pytest.mark.parametrize("microphone", [noisy_speech], indirect=True)
def test_noise_is_reported_as_something_that_training_reduces_and_its_badge_outlives_a_reload(page):
    Path("text.txt").write_text("Is this one fine?")
    with recording("--text", "text.txt") as server:
        consent(page, server.url)
        read(page)
        expect(page.get_by_text("Noise: training reduces it")).to_be_visible()
        page.reload()
        expect(page.locator(".badge", has_text="Noise")).to_be_visible()


@pytest.mark.parametrize("microphone", [lambda: np.zeros(MICROPHONE_RATE)], indirect=True)
def test_a_silent_take_is_refused_and_its_sentence_stays(page):
    with recording() as server:
        consent(page, server.url)
        shown = page.locator(".sentence").text_content()
        read(page, seconds=1)
        expect(page.get_by_text("No speech was heard")).to_be_visible()
        expect(page.locator(".sentence")).to_have_text(shown)
    assert not list(Path("voice").glob("take_*"))


@pytest.mark.parametrize(
    "microphone", [["--use-fake-device-for-media-stream", "--deny-permission-prompts"]], indirect=True
)
def test_a_denied_microphone_is_explained(page):
    with recording() as server:
        consent(page, server.url)
        expect(page.get_by_text("may not use the microphone")).to_be_visible()
