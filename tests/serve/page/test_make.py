"""The Make view, in real Chromium."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import soundfile
from browsing import Requests, button, come_back, download, expect, go_to, plays, press, press_by_keyboard, results
from helpers import tone
from serving import BEEPING_VOICE, HOSTILE, STEREO_MELODY_MODEL, serving_in_thread

from audiotrain.serve.options import MAX_CHARACTERS

pytestmark = pytest.mark.slow

AUDIO = "**/v1/audio/*"
# Over the limit, and quick to say.
FIRST, SECOND = "The first paragraph is here.", "The second one follows."
LONG_TEXT = f"{FIRST}{' ' * 3000}\n\n{SECOND}{' ' * 3000}"


@pytest.fixture(scope="module")
def server(small_voice):
    with serving_in_thread(small_voice, STEREO_MELODY_MODEL) as started:
        yield started


def text_box(page):
    return page.get_by_label("Text", exact=True)


def make(page, text):
    text_box(page).fill(text)
    press(page, "Make")
    expect(results(page).first).to_contain_text(text)


def stored_results(page, *bodies):
    """Results in the form in which earlier releases stored them."""
    stored = [{"makes": "speech", "body": body, "seconds": 1, "peaks": [1], "notes": []} for body in bodies]
    page.evaluate("stored => localStorage.setItem('audiotrain-history', stored)", json.dumps(stored))
    page.reload()


def test_speech_is_made_by_keyboard_and_made_again_after_a_reload(page, server):
    page.goto(server.url)
    expect(page.get_by_text("Nothing made yet")).to_be_visible()
    page.get_by_label("Model").focus()
    for keys in ("Tab", f"Hello {HOSTILE}", "Tab", "Tab", "b", "Tab", "ArrowRight"):
        (page.keyboard.press if keys in ("Tab", "ArrowRight") else page.keyboard.type)(keys)
    page.get_by_label("Seed").press("Enter")
    expect(results(page)).to_contain_text([HOSTILE])
    expect(results(page)).to_contain_text(["voice, step 8 · bo · 1.05×"])
    expect(page.get_by_label("Seed")).to_be_focused()
    first = download(page, results(page))
    assert soundfile.info(first).duration > 0.5
    plays(results(page))

    page.reload()
    press_by_keyboard(page, "Make again")
    expect(results(page).get_by_role("link", name="Download")).to_be_visible()
    expect(button(page, "Make again")).to_be_focused()
    assert download(page, results(page)).read_bytes() == first.read_bytes()
    press(page, "Edit")
    expect(page.get_by_label("Speed")).to_have_value("1.05")
    expect(page.get_by_label("Voice")).to_have_value("bo")


def test_each_speaker_of_a_voice_sounds_different_with_one_seed(page, server):
    page.goto(server.url)
    page.get_by_label("Seed").fill("1")
    sounds = []
    for speaker in ("ana", "bo"):
        page.get_by_label("Voice").select_option(speaker)
        make(page, "Hello.")
        expect(results(page).first).to_contain_text(f"{speaker} · seed 1")
        sounds.append(download(page, results(page).first).read_bytes())
    assert sounds[0] != sounds[1]


def test_a_melody_is_followed_and_put_back_until_the_page_is_reloaded(page, server):
    page.goto(server.url)
    page.get_by_label("Model").select_option("export")
    expect(page.get_by_label("Pitch")).to_have_count(0)
    page.get_by_label("Melody").set_input_files(tone("songs/tune.wav", 2))
    press(page, "Make")
    expect(results(page)).to_contain_text(["with a melody"])
    first = download(page, results(page))
    assert (soundfile.info(first).channels, soundfile.info(first).duration) == (2, 2)

    page.get_by_label("Model").select_option("voice")
    press(page, "Edit")
    press(page, "Make")
    expect(results(page)).to_have_count(2)
    assert download(page, results(page).first).read_bytes() == first.read_bytes()
    page.reload()
    press(page, "Edit")
    expect(page.get_by_text("Not put back from that result: its melody")).to_be_visible()


def test_all_of_a_text_over_the_servers_limit_is_read(page, server):
    page.goto(server.url)
    page.get_by_label("Seed").fill("1")
    apart = []
    for text in (FIRST, SECOND):
        make(page, text)
        apart.append(soundfile.read(download(page, results(page).first))[0])
    text_box(page).clear()
    page.keyboard.insert_text(LONG_TEXT)
    press(page, "Make")
    expect(results(page)).to_have_count(3)
    whole, _ = soundfile.read(download(page, results(page).first))
    assert whole[: len(apart[0])] == pytest.approx(apart[0])
    assert whole[-len(apart[1]) :] == pytest.approx(apart[1])

    page.get_by_label("Model").select_option("export")
    press(page, "Make")
    expect(page.get_by_text(f"too long: it has {len(LONG_TEXT):,} characters, and the limit is 4,096")).to_be_visible()


def test_a_long_text_is_divided_between_sentences_and_never_inside_markup(page, server):
    page.goto(server.url)

    def split(text):
        script = "async ([text, limit]) => (await import('./page/split.js')).splitText(text, 'speech', limit)"
        parts = page.evaluate(script, [text, MAX_CHARACTERS])
        assert len(parts) > 1 and max(map(len, parts)) <= MAX_CHARACTERS
        return parts

    units = ["Dr. Brown paid 3.50 at approx. 9 this morning. ", "今天下雨了。", "word ", "😀😀 ", "A line\r\n"]
    units += ["wait [pause 2 s] and ", "*so very much* ", '<sub alias="a b. C d">w w w</sub> ', "[a link](http://a) "]
    for unit in units:
        parts = split(unit * 1000)
        assert "".join(parts) == unit * 1000
        assert all(part.count("*") % 2 == 0 and part.count("[") == part.count("]") for part in parts)
        assert " and" in unit or all(part.startswith(unit) for part in parts)

    ssml = f'<speak><prosody rate="80%">{"<s>Tea &amp; cake.</s> " * 500}</prosody></speak>'
    assert sum(len(ElementTree.fromstring(part).findall("prosody[@rate]/s")) for part in split(ssml)) == 500
    code = "x = 1\n\n" * 1000
    assert all(part.count("```") == 2 for part in split(f"Before.\n```py\n{code}```\nAfter."))
    for text in ("a" * 5000, "word " * 30_000):
        with pytest.raises(Exception, match="too long"):
            split(text)


def test_a_part_of_a_long_text_that_the_voice_cannot_read_is_left_out_with_a_note(page, server):
    page.goto(server.url)
    text_box(page).fill(f"Hello. {'Привет как дела сегодня. ' * 340}Bye.")
    press(page, "Make")
    expect(results(page)).to_contain_text("a part of the text is left out")
    expect(results(page)).not_to_contain_text("only the first part")


def test_two_tabs_keep_each_others_results_and_clear_can_be_undone(page, server):
    page.goto(server.url)
    stored_results(page, {"model": "voice", "input": "Old.", "seed": 1})
    other = page.context.new_page()
    other.goto(server.url)
    make(page, "One.")
    make(other, "Two.")
    for tab in (page, other):
        expect(results(tab)).to_contain_text(["Two.", "One.", "Old."])

    press_by_keyboard(page, "Clear")
    expect(results(other)).to_have_count(0)
    expect(button(page, "Clear")).to_be_focused()
    make(other, "Three.")
    press_by_keyboard(page, "Undo")
    expect(button(page, "Clear")).to_be_focused()
    plays(results(page).filter(has_text="One."))
    other.reload()
    expect(results(other)).to_contain_text(["Three.", "Two.", "One.", "Old."])


def test_stop_keeps_the_part_that_was_made_and_moves_no_button(page, server):
    requests = Requests(page, AUDIO, hold_from=1)
    page.goto(server.url)
    text_box(page).fill(LONG_TEXT)
    button(page, "Make").scroll_into_view_if_needed()
    places = [button(page, name).bounding_box() for name in ("Make", "Stop")]
    press(page, "Make")
    requests.wait_until_held()
    assert [button(page, name).bounding_box() for name in ("Make", "Stop")] == places
    expect(page.get_by_text(re.compile(r"^Making: \d+ s"))).to_be_in_viewport()
    press_by_keyboard(page, "Stop")
    expect(results(page)).to_contain_text(f"seed {requests.bodies[1]['seed']}")
    expect(results(page)).to_contain_text("only the first part")
    expect(button(page, "Stop")).to_be_focused()
    assert [button(page, name).bounding_box() for name in ("Make", "Stop")] == places
    part = soundfile.info(download(page, results(page))).duration

    requests.release()
    press(page, "Make again")
    expect(results(page)).not_to_contain_text("only the first part")
    assert soundfile.info(download(page, results(page))).duration > part > 0.5


def test_music_plays_as_it_arrives_and_another_view_ends_the_playing_status(page, server):
    page.goto(server.url)
    page.get_by_label("Model").select_option("export")
    page.get_by_label("Seconds").fill("120")
    press(page, "Make")
    expect(page.get_by_text("Playing")).to_be_visible()
    go_to(page, "Run")
    go_to(page, "Make")
    assert "Playing" not in page.locator("form").inner_text()
    button(page, "Stop").click(force=True)  # A fast machine may have made it all.
    expect(results(page)).to_have_count(1)
    server.wait_until("/health", lambda health: not health["requests"])


def test_make_again_answers_beside_its_button_far_down_the_history(page, server):
    page.goto(server.url)
    stored_results(page, *({"model": name, "input": "Hi.", "seed": 1} for name in ["voice@8"] * 29 + ["voice@2"]))
    press(results(page).last, "Make again")
    expect(results(page).last.get_by_text("There is no checkpoint 2")).to_be_in_viewport()

    requests = Requests(page, AUDIO, hold_from=0)
    card = results(page).nth(20)
    card.scroll_into_view_if_needed()
    place = button(card, "Make again").bounding_box()
    press(card, "Make again")
    expect(button(card, "Stop")).to_be_in_viewport()
    assert button(card, "Make again").bounding_box() == place
    requests.release()
    expect(card.get_by_role("link", name="Download")).to_be_in_viewport()
    assert button(card, "Make again").bounding_box() == place


@pytest.mark.parametrize(
    ("body", "notice"),
    [
        ({"model": "voice@2"}, "Checkpoint 2 is no longer on this server"),
        ({"model": "other@8"}, "Model other is no longer on this server"),
        ({"model": "voice@8", "voice": "cy"}, "Voice cy is no longer on this server"),
    ],
)
def test_edit_says_what_is_gone_and_nothing_else_is_used_in_its_place(page, server, body, notice):
    requests = Requests(page, AUDIO)
    page.goto(server.url)
    stored_results(page, body | {"input": "Hi.", "seed": 1})
    press(page, "Edit")
    expect(page.get_by_text(notice)).to_be_in_viewport()
    press(page, "Make")
    page.locator("select:invalid").select_option(index=1)
    expect(page.get_by_text(notice)).to_be_hidden()
    make(page, "Chosen.")
    assert [sent["input"] for sent in requests.bodies] == ["Chosen."]


def test_the_page_catches_up_with_a_restart_with_a_key_and_other_models(page, small_voice):
    run = shutil.copytree(small_voice, "voice")
    with serving_in_thread(run) as server:
        page.goto(server.url)
        text_box(page).fill("Still here.")
        page.get_by_label("Voice").select_option("ana")
    come_back(page)
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    press(page, "Make")
    expect(page.get_by_text("does not answer")).to_have_count(2)
    text_box(page).focus()

    Path(run, "checkpoints/step_000004.ckpt").unlink()
    with serving_in_thread(run, BEEPING_VOICE, port=server.port, api_key="secret"):
        come_back(page)
        page.get_by_label("API key").fill("guess")
        page.keyboard.press("Enter")
        expect(page.get_by_text("not accepted")).to_be_visible()
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Model").get_by_role("option")).to_have_text(["voice", "voice_export"])
        expect(page.get_by_label("Checkpoint").get_by_role("option")).to_have_text(["8 (default)", "Step 8"])
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.get_by_role("main")).not_to_contain_text("does not answer")
        expect(text_box(page)).to_be_focused()
        press(page, "Make")
        expect(results(page)).to_contain_text(re.compile(r"Still here\..*ana"))
