"""Tempo, loops and in-painting in the Make view, in real Chromium."""

import numpy as np
import pytest
import soundfile
from browsing import Requests, button, download, expect, press, press_by_keyboard, results
from serving import MUSIC_MODEL, drums, serving_in_thread, tempo_in, wav_chunks

pytestmark = pytest.mark.slow

# Keeps what the page gives to Web Audio, which still plays it.
WATCH_PLAYBACK = """{
  window.started = [];
  const { start } = AudioBufferSourceNode.prototype;
  AudioBufferSourceNode.prototype.start = function (...times) {
    started.push(this);
    start.apply(this, times);
  };
}"""
PLAYING = "started.filter((node) => node.context.state !== 'closed').map((node) => [node.loop, node.buffer.length])"


@pytest.fixture(scope="module")
def server(masked_run):
    with serving_in_thread(MUSIC_MODEL, masked_run) as started:
        yield started


def make(page):
    """The new result's download."""
    count = results(page).count()
    press(page, "Make")
    expect(results(page)).to_have_count(count + 1)
    return download(page, results(page).first)


def changed_seconds(before, after):
    (old, rate), (new, _) = soundfile.read(before, always_2d=True), soundfile.read(after, always_2d=True)
    assert new.shape == old.shape
    return np.flatnonzero((old != new).any(1))[[0, -1]] / rate


def test_a_loop_plays_round_downloads_exactly_and_is_put_back_after_a_reload(page, server):
    page.add_init_script(WATCH_PLAYBACK)
    page.goto(server.url)
    expect(page.get_by_label("Loop")).to_be_visible()
    expect(page.get_by_label("Tempo")).to_have_count(0)
    page.get_by_label("Model").select_option("masked")
    expect(page.get_by_label("beat")).to_have_count(0)
    for label, value in {"Seconds": "5", "Tempo": "233", "Bars": "2", "Chords": "Am F"}.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Meter").select_option("3/4")
    page.get_by_label("Loop").check()
    first = make(page)
    expect(results(page)).to_contain_text("233 bpm · 3/4 · 2 bars · loop · Am F")
    length = round(6 * 60 / 233 * 32000)
    assert (soundfile.info(first).frames, tempo_in(first.read_bytes())) == (length, (6, "3/4", 233))
    assert {"smpl", "LIST"} <= wav_chunks(first.read_bytes()).keys()

    assert page.evaluate(PLAYING) == [[True, length]]
    press(page, "Play this result")
    page.wait_for_function("() => started[1]?.context.currentTime > 1.1 * started[1].buffer.duration")
    expect(button(page, "Pause this result")).to_be_visible()
    assert page.evaluate(PLAYING) == [[True, length]]
    press(page, "Clear")
    page.wait_for_function(f"() => {PLAYING}.length === 0")

    press(page, "Undo")
    page.reload()
    press(page, "Edit")
    assert make(page).read_bytes() == first.read_bytes()


def test_a_streamed_result_keeps_its_captions_tempo(page, server):
    page.goto(server.url)
    page.get_by_label("Model").select_option("masked")
    page.get_by_label("Text", exact=True).fill("drums, 90 bpm")
    page.get_by_label("Seconds").fill("2")
    file = make(page)
    assert (soundfile.info(file).frames, tempo_in(file.read_bytes())) == (64000, (0, "4/4", 90))


def test_another_models_result_is_inpainted_by_keyboard(page, server):
    page.goto(server.url)
    page.get_by_label("Seconds").fill("2")
    take = make(page)
    press_by_keyboard(page, "In-paint or vary")
    expect(page.get_by_label("Model")).to_have_value("masked")
    expect(page.get_by_label("Start (s)")).to_be_focused()
    expect(page.get_by_label("Bars")).to_be_disabled()
    for key in ("0", "Tab", *"1.25", "Enter"):
        page.keyboard.press(key)
    expect(results(page).first).to_contain_text("in-painted from 0 to 1.25 s")
    assert changed_seconds(take, download(page, results(page).first)) == pytest.approx([0, 1.25], abs=0.01)

    press_by_keyboard(page, "Remove")
    expect(page.get_by_label("Recording")).to_be_focused()
    page.get_by_label("Bars").fill("1")
    assert soundfile.info(make(page)).duration == 2


def test_a_file_is_inpainted_where_its_waveform_is_dragged_over_or_is_varied(page, server):
    soundfile.write("song.wav", np.stack([drums(4, 44100)] * 2, 1), 44100, "PCM_24")
    requests = Requests(page, "**/v1/audio/*")
    page.goto(server.url)
    page.get_by_label("Model").select_option("masked")
    page.get_by_label("Recording").set_input_files("song.wav")
    press(page, "Make")  # Refused by the form, which has neither a span nor a variation.
    wave = page.locator(".markable")
    wave.scroll_into_view_if_needed()
    width = wave.bounding_box()["width"]
    wave.drag_to(wave, source_position={"x": 0.5 * width, "y": 9}, target_position={"x": 0.25 * width, "y": 9})
    inpainted = make(page)
    assert len(requests.bodies) == 1
    assert changed_seconds("song.wav", inpainted) == pytest.approx([1, 2], abs=0.03)

    for label, value in {"Start (s)": "", "End (s)": "", "Variation": "1"}.items():
        page.get_by_label(label).fill(value)
    assert changed_seconds("song.wav", make(page)) == pytest.approx([0, 4], abs=0.01)
    press(results(page).last, "Edit")
    assert make(page).read_bytes() == inpainted.read_bytes()
    page.reload()
    press(page, "Edit")
    expect(page.get_by_text("Not put back from that result: its recording")).to_be_visible()
