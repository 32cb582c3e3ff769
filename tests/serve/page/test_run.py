"""The Run view, in real Chromium."""

import shutil
from pathlib import Path

import pytest
from browsing import Requests, button, come_back, expect, go_to, plays, press, press_by_keyboard
from helpers import STEREO_MELODY, train_command
from serving import HOSTILE, serving, serving_in_thread

from audiotrain.commands.main import main

pytestmark = pytest.mark.slow

AUDIO = "**/v1/audio/*"
STEPS = [f"Step {step}" for step in range(1, 8)]


@pytest.fixture(scope="module")
def melody_run(songs, tmp_path_factory, shared_cache):
    """A run with seven checkpoints, and with samples at only some of their steps."""
    run = tmp_path_factory.mktemp("page") / "melody"
    every = ("checkpoint.every_steps=1", "checkpoint.keep_last=null", "generate.every_steps=1000")
    assert main(train_command(songs, run, "optim.steps=7", *every, *STEREO_MELODY)) == 0
    return run


@pytest.fixture(scope="module")
def server(small_voice, melody_run):
    with serving_in_thread(small_voice, melody_run) as started:
        yield started


def compared(page):
    return page.get_by_role("form", name="Compare checkpoints").locator(".tile")


def samples(page):
    return page.get_by_role("region", name="Samples").locator(".tile")


def test_a_codecs_run_shows_round_trips_and_scores_and_offers_no_generation(page, codec_run):
    with serving_in_thread(codec_run) as server:
        page.goto(server.url)
        expect(page.locator(".chart circle")).to_have_count(2)
        expect(samples(page).locator("> span")).to_have_text(["Real audio", "Step 2", "Step 4"])
        plays(samples(page).first)
        plays(samples(page).last)
        expect(page.get_by_role("region", name="Metrics").get_by_role("row", name="bit rate")).to_contain_text("800")
        expect(button(page, "Compare")).to_be_hidden()
        go_to(page, "Make")
        expect(page.get_by_text("No model is being served")).to_be_visible()


def test_a_voices_checkpoints_say_a_real_clips_words_as_its_speaker(page, server, small_voice):
    requests = Requests(page, AUDIO)
    page.goto(f"{server.url}/#run")
    expect(page.locator(".chart circle")).to_have_count(2)
    expect(samples(page)).to_contain_text(["Real audio", "Codec alone", "Step 4", "Step 8"])
    plays(samples(page).first)
    press_by_keyboard(page, "Compare")
    expect(compared(page)).to_contain_text(["Real audio", "Step 4", "Step 8"])
    expect(button(page, "Compare")).to_be_focused()
    plays(compared(page).first)
    plays(compared(page).last)
    prompt = (small_voice / "samples/step_000004/0000.txt").read_text().strip()
    assert [f"{body['input']}; speaker={body['voice']}" for body in requests.bodies] == [prompt, prompt]

    page.get_by_label("Text to compare on").fill(HOSTILE)
    press(page, "Compare")
    expect(compared(page)).to_contain_text(["of its own text", "Step 4", "Step 8"])
    assert [body["input"] for body in requests.bodies[2:]] == [HOSTILE, HOSTILE]


def test_a_comparison_stays_with_its_run_and_outlasts_another_view(page, server):
    requests = Requests(page, AUDIO, hold_from=1)
    page.goto(f"{server.url}/#run")
    press(page, "Compare")
    requests.wait_until_held()
    page.get_by_label("Run", exact=True).select_option("melody")
    with page.expect_event("requestfinished", lambda request: "/audio/" in request.url):
        requests.release()
    go_to(page, "Make")
    go_to(page, "Run")
    expect(page.get_by_role("heading", name="melody")).to_be_visible()
    expect(compared(page)).to_have_count(0)
    page.get_by_label("Run", exact=True).select_option("voice")
    expect(compared(page)).to_contain_text(["Real audio", "Step 4", "Step 8"])
    plays(compared(page).last)


@pytest.mark.parametrize("damaged", [3, 7])
def test_every_kept_checkpoint_is_heard_and_a_damaged_one_fails_alone(page, melody_run, damaged):
    checkpoint = Path(shutil.copytree(melody_run, "run"), f"checkpoints/step_{damaged:06d}.ckpt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:1000])
    requests = Requests(page, AUDIO)
    with serving_in_thread("run") as server:
        page.goto(f"{server.url}/#run")
        expect(samples(page).locator("> span")).to_have_text(["Real audio", "Codec alone", "Step 1", "Step 7"] * 2)
        press(page, "Compare")
        expect(compared(page)).to_contain_text(["Real audio", *STEPS])
        expect(compared(page).nth(damaged)).to_contain_text(checkpoint.name)
        expect(compared(page).get_by_role("button", name="Play")).to_have_count(7)
        plays(compared(page).nth(6))
    assert all(body["melody"] and body["labels"]["artist"] for body in requests.bodies)
    assert len({body["seed"] for body in requests.bodies[1:]}) == 1


def test_a_run_is_followed_while_it_trains_behind_a_key(page, train):
    train("optim.steps=2", "checkpoint.keep_last=null")
    shutil.rmtree("run/checkpoints")
    with serving("run", "--api-key", "secret") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        press(page, "Continue")
        expect(page.get_by_text("No samples yet")).to_be_visible()
        go_to(page, "Make")
        expect(page.get_by_text("run cannot be heard. It has saved no checkpoint yet.")).to_be_visible()
        go_to(page, "Run")
        settings = ("optim.steps=6", "generate.every_steps=3", f"generate.prompts={HOSTILE}")
        train(*settings)
        expect(samples(page).locator("> span")).to_have_text(["Step 3", "Step 6"])
        expect(page.get_by_text(HOSTILE)).to_be_visible()
        plays(samples(page).last)
        go_to(page, "Data")
        expect(page.get_by_text("No data is being served")).to_be_visible()
        go_to(page, "Make")
        expect(page.get_by_label("Artist")).to_be_visible()


def test_a_view_that_could_not_load_is_shown_once_the_server_answers(page, server):
    page.goto(server.url)
    expect(page.get_by_label("Model")).to_be_visible()
    page.context.set_offline(True)
    go_to(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    button(page, "Try again").focus()
    page.context.set_offline(False)
    come_back(page)
    expect(page.get_by_role("heading", name="Loss")).to_be_visible()
    expect(page.get_by_role("main")).to_be_focused()
