from pathlib import Path

import pytest
from helpers import corpus_at, tone
from praatio import textgrid

from audiotrain.corpus.audit import Limits

SPEECH = Limits(transcripts=True)
SRT = "1\n00:00:00,000 --> 00:00:01,900\nThe tea is\nhot.\n\n2\n00:00:02,000 --> 00:00:03,900\nMind the step.\n"
VTT = (
    "WEBVTT\nKind: captions\n\nSTYLE\n::cue { color: red }\n\nfirst\n00:00.000 --> 00:01.900 align:start\n"
    "The tea is hot.\n\nNOTE not said\n\nsecond cue\n00:02.000 --> 00:03.900\nMind the step.\n"
)
LABELS = "0.000000\t1.900000\tThe tea is hot.\n\\\t100.0\t900.0\n2,000000\t3,900000\tMind the step.\n"
BOTH = [(0, 1.9, "The tea is hot."), (2, 3.9, "Mind the step.")]


def talk(files, **options):
    tone("data/talk.flac", 4)
    for name, text in files.items():
        Path("data", name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return corpus_at("data", options.pop("limits", SPEECH), **options)


def cues(corpus):
    return [(clip.start, clip.end, clip.text) for clip in corpus.clips]


def grid(tiers, kind="long_textgrid"):
    made = textgrid.Textgrid()
    for name, entries in tiers.items():
        made.addTier(textgrid.IntervalTier(name, entries, 0, 4))
    made.save("made.TextGrid", kind, includeBlankSpaces=True)
    return Path("made.TextGrid").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "name", ["talk.srt", "TALK.SRT", "talk.flac.vtt", "talk.txt", "talk_labels.txt", "talk.TextGrid"]
)
def test_timed_text_cuts_its_recording_however_it_was_saved(name, line_end, encoding):
    text = {"srt": SRT, "vtt": VTT, "txt": LABELS, "textgrid": grid({"text": BOTH})}[name.rpartition(".")[2].lower()]
    corpus = talk({name: text.replace("\n", line_end).encode(encoding)})
    assert cues(corpus) == BOTH
    assert not corpus.problems


@pytest.mark.parametrize(
    ("suffix", "language"), [("en", "en"), ("pt-BR", "pt-br"), ("eng.sdh", "en"), ("en-orig", "en"), ("zh-Hans", "zh")]
)
def test_a_suffix_names_the_language(suffix, language):
    corpus = talk({f"talk.{suffix}.srt": SRT})
    assert cues(corpus) == BOTH
    assert corpus.clips[0].tags == {"language": language}


def test_a_suffix_that_is_no_language_is_another_file():
    assert not talk({"talk.old.srt": SRT}).clips


def test_among_translations_the_spoken_language_is_asked_for_and_then_used():
    files = {"talk.en.srt": SRT, "talk.de.srt": SRT.replace("Mind the step.", "Vorsicht, Stufe.")}
    (problem,) = talk(files).problems
    assert "de, en" in problem.detail
    assert "speech.language" in problem.detail
    assert talk(files, language="de").clips[1].text == "Vorsicht, Stufe."


@pytest.mark.parametrize(
    ("written", "said", "speaker"),
    [
        ('{\\an8}<i>Salt</i> &amp; <font color="red">pepper</font>', "Salt & pepper", ""),
        ("<v.loud Ana Ruiz>Come <c.yellow>in</c> now</v>", "Come in now", "Ana Ruiz"),
        ("- [door slams] Who is it?\n- (softly) Me.", "Who is it? Me.", ""),
        (">> ANA: It is 3 &lt; 4.", "It is 3 < 4.", "ANA"),
        ("[SPEAKER_01]: So we went.", "So we went.", "SPEAKER_01"),
        ("1984", "1984", ""),
    ],
)
def test_markup_and_sounds_are_not_words(written, said, speaker):
    corpus = talk({"talk.vtt": f"WEBVTT\n\n00:00.000 --> 00:01.500\n{written}\n\n00:02.000 --> 00:03.000\n♪ la la ♪\n"})
    assert [(clip.text, clip.speaker) for clip in corpus.clips] == [(said, speaker)]


def test_scrolling_captions_give_each_line_once():
    vtt = (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.890\n \nthe<00:00:00.400><c> tea</c><00:00:00.900><c> is hot</c>\n\n"
        "00:00:01.890 --> 00:00:01.900\nthe tea is hot\n \n\n"
        "00:00:01.900 --> 00:00:03.900\nthe tea is hot\nmind<00:00:02.400><c> the step</c>\n"
    )
    assert cues(talk({"talk.en.vtt": vtt})) == [(0, 1.89, "the tea is hot"), (1.9, 3.9, "mind the step")]


def test_a_cue_with_a_broken_time_is_named_and_joins_no_other():
    corpus = talk({"talk.srt": SRT.replace("00:00:03,900", "soon")})
    assert cues(corpus) == BOTH[:1]
    assert [problem.detail[:18] for problem in corpus.problems] == ["the text at line 6"]


@pytest.mark.parametrize("name", ["talk.srt", "talk.TextGrid"])
def test_a_file_with_no_times_is_named(name):
    corpus = talk({name: "Just words."})
    assert not corpus.clips
    assert any(name in problem.detail for problem in corpus.problems)


@pytest.mark.parametrize("kind", ["long_textgrid", "short_textgrid"])
def test_an_aligners_words_are_joined_into_phrases_and_its_phones_ignored(kind):
    words = [(0.1, 0.5, "the"), (0.5, 1.4, "tea"), (1.4, 2.2, "sil"), (2.2, 3, "mind"), (3.1, 3.9, "that")]
    corpus = talk({"talk.TextGrid": grid({"Ana - words": words, "Ana - phones": [(0.1, 0.2, "DH")]}, kind)})
    assert cues(corpus) == [(0.1, 1.4, "the tea"), (2.2, 3.9, "mind that")]
    assert {clip.speaker for clip in corpus.clips} == {"Ana"}


def test_tiers_that_are_named_after_people_are_speakers():
    corpus = talk({"talk.TextGrid": grid({"Ana": BOTH[:1], "Bo": BOTH[1:], "comments": [(0, 4, "noisy")]})})
    assert [(clip.speaker, clip.text) for clip in corpus.clips] == [("Ana", BOTH[0][2]), ("Bo", BOTH[1][2])]


def test_subtitles_win_over_a_whole_transcript_but_not_over_a_songs_caption():
    files = {"talk.srt": SRT, "talk.txt": "Slow piano, with soft strings behind"}
    assert cues(talk(files)) == BOTH
    assert cues(talk(files, limits=Limits())) == [(0, None, files["talk.txt"])]


def test_a_textgrid_beside_a_transcript_is_only_its_alignment():
    corpus = talk({"talk.lab": "The tea is hot. Mind the step.", "talk.TextGrid": grid({"words": BOTH})})
    assert cues(corpus) == [(0, None, "The tea is hot. Mind the step.")]


def test_a_line_that_is_repeated_to_highlight_each_word_is_one_clip():
    lines = ["<u>Tea</u> is hot", "Tea <u>is</u> hot", "Tea is <u>hot</u>"]
    srt = "\n".join(f"{n}\n00:00:0{n},000 --> 00:00:0{n + 1},000\n{line}\n" for n, line in enumerate(lines))
    assert cues(talk({"talk.srt": srt})) == [(0, 3, "Tea is hot")]


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("talk.srt", SRT + "\n3\n00:00:10,000 --> 00:0", "the text at line 10 has no times"),
        ("talk.srt", SRT.replace("Mind", "(Do) mind"), "at 2 s, what is in brackets"),
        ("talk.txt", "My labels\n" + LABELS, "line 1 is not a start"),
        ("Labels 1.txt", LABELS, "unlike"),
        ("talk.TextGrid", {"words": [(0, 1, "so"), (1, 2, "<unk>"), (3, 4, "then")]}, "did not know a word"),
    ],
)
def test_words_that_are_not_used_are_told_of(name, content, told):
    corpus = talk({name: grid(content) if isinstance(content, dict) else content})
    assert any(told in line for line in [*corpus.notes, *(problem.detail for problem in corpus.problems)])
