import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from audiotrain.labelling import vad
from audiotrain.labelling.script import NOT_IN_SCRIPT, RETAKEN, Script, match_to_script
from audiotrain.labelling.vad import FRAME_SECONDS, Activity, find_phrases

BOOK = """# The Ferry

"Is it far?" asked Mara. The boatman, who was 73, said nothing at all.

A heron stood in the shallows and watched them pass. It had seen it all before.

They landed at *dusk* — cold, wet and very hungry. Nobody came to meet them.
"""


def said(transcripts, text=BOOK, language="en"):
    script = Script(text, language)
    matches = match_to_script(transcripts, script)
    return [match.fault or script.text(match.words.start, match.words.stop) for match in matches]


@given(st.lists(st.tuples(st.integers(5, 700), st.integers(4, 100)), min_size=1, max_size=12))
def test_pieces_hold_all_the_speech_in_order_and_none_is_too_long(stretches):
    speech = np.concatenate([np.r_[np.ones(spoken), np.zeros(pause)] for spoken, pause in stretches])
    phrases, other_sounds = find_phrases(Activity(speech, 50 * speech - 70), len(speech) * FRAME_SECONDS)
    pieces = vad.cut_at_long_pauses(phrases, vad.SHORTEST_SECONDS)
    bounds = np.array([(piece.start, piece.end) for piece in pieces])
    assert (np.diff(bounds.ravel()) >= 0).all()
    assert np.diff(bounds).max() <= vad.LONGEST_SECONDS
    moments = (np.flatnonzero(speech) + 0.5) * FRAME_SECONDS
    assert (np.searchsorted(bounds.ravel(), moments, "right") % 2 == 1).all()
    assert not other_sounds


def test_misheard_pieces_get_the_scripts_words_and_marks():
    heard = ["is it far asked Myra", "The boat man who was seventy-three", "said nothing at tall.", "A herring stood"]
    expected = ['"Is it far?" asked Mara.', "The boatman, who was 73,", "said nothing at all.", "A heron stood"]
    assert said(heard) == expected


def test_a_heading_a_retake_and_a_skipped_paragraph_cost_only_themselves():
    assert said(
        [
            "Chapter seven, read by the author.",
            "Is it far? asked Mara.",
            "The boatman who was 73 said",
            "The boatman who was 73 said nothing at all.",
            "They landed at dusk, cold, wet and very hungry.",
            "Nobody came to meet them.",
        ]
    ) == [
        NOT_IN_SCRIPT,
        '"Is it far?" asked Mara.',
        RETAKEN,
        "The boatman, who was 73, said nothing at all.",
        "They landed at dusk — cold, wet and very hungry.",
        "Nobody came to meet them.",
    ]


def test_a_piece_with_a_slip_inside_it_is_not_given_words_that_hide_it():
    heard = ["A heron stood in the shallows and, sorry let me try that again, and watched them pass."]
    assert said(heard) == [NOT_IN_SCRIPT]


@pytest.mark.parametrize(
    ("language", "parts"),
    [("zh", ["今天天气很好。", "「我们去公园吧！」"]), ("fr", ["« Tu viens ? » dit-il.", "L’été s’achève !"])],
)
def test_other_ways_of_writing_keep_their_marks(language, parts):
    heard = ["".join(filter(lambda letter: letter.isalnum() or letter == " ", part)) for part in parts]
    assert said(heard, ("" if language == "zh" else " ").join(parts), language) == parts


@pytest.mark.parametrize(
    "written",
    [
        "Dial a new [extension](https://example.org/a), then wait.",
        "Dial a new <b>extension</b>[^1], then [smile] wait.",
        "Dial a new exten-\nsion, then wait.",
        "p001|Dial a new extension, then wait.",
        "1\n00:00:01,000 --> 00:00:03,000\nDial a new extension, then wait.",
    ],
)
def test_what_is_written_and_not_read_is_no_part_of_a_transcript(written):
    assert said(["dial a new extension then wait"], written) == ["Dial a new extension, then wait."]
