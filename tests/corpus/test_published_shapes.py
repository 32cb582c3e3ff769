"""Tables and sidecars in the shapes that other tools and datasets publish."""

import json
from pathlib import Path

import pytest
from helpers import corpus_at, reasons, texts, tone
from hypothesis import given
from hypothesis import strategies as st

import audiotrain
from audiotrain.corpus.summary import count_files
from audiotrain.utils.errors import UserError


def write(name, *lines):
    Path("set", name).parent.mkdir(parents=True, exist_ok=True)
    Path("set", name).write_text("\n".join(lines), encoding="utf-8")


def tones(*names):
    for name in names:
        tone(f"set/{name}")


@pytest.mark.parametrize(("speaker", "language"), [("mei", "ZH"), ("mei", "zh"), ("", "Zh")])
def test_a_gpt_sovits_list_gives_text_speaker_and_language(speaker, language):
    tones("cut_0.wav", "cut_1.wav")
    rows = [f"E:\\out\\cut_{n}.wav|{speaker}|{language}|{text}" for n, text in enumerate(["天黑了。", "下雨了。"])]
    write("cuts.list", *rows)
    for path in ("set", "set/cuts.list"):
        corpus = audiotrain.check(path, "tts/mini")
        assert texts(corpus) == {"cut_0.wav": "天黑了。", "cut_1.wav": "下雨了。"}
        assert {(clip.speaker, clip.tags["language"].lower()) for clip in corpus.clips} == {(speaker, "zh")}


def test_rows_are_joined_by_an_id_to_audio_that_is_already_cut():
    tones("wav/-xy12.wav", "wav/ab_34.wav")
    write("caps.csv", "ytid,start_s,end_s,caption,author_id", "-xy12,30,31,A harp.,4", "ab_34,120,121,A tuba.,7")
    corpus = corpus_at("set")
    assert texts(corpus) == {"-xy12.wav": "A harp.", "ab_34.wav": "A tuba."}
    assert {(clip.start, clip.duration) for clip in corpus.clips} == {(0, 1)}


def test_a_row_may_have_more_tags_than_the_header_has_columns():
    tones("01/1.mp3", "02/2.mp3")
    header = "TRACK_ID\tPATH\tDURATION\tTAGS"
    tags = "genre---ska\tinstrument---horn\tmood/theme---sunny"
    write("tags.tsv", header, "track_1\t01/1.mp3\t1.0\tgenre---dub", f"track_2\t02/2.mp3\t1.0\t{tags}")
    one, two = corpus_at("set").clips
    assert one.tags["genre"] == "dub"
    assert [two.tags[name] for name in ("genre", "instrument", "moods")] == ["ska", "horn", "sunny"]


@pytest.mark.parametrize(
    ("caption", "lyrics"),
    [("a_prompt.txt", "a_lyrics.txt"), ("a.caption.txt", "a.lyrics.txt"), ("a.caption.txt", "a.txt")],
)
def test_a_caption_beside_lyrics_is_the_caption(caption, lyrics):
    tones("a.flac")
    write(caption, "A lone harp")
    write(lyrics, "Oh the river runs")
    assert texts(corpus_at("set")) == {"a.flac": "A lone harp"}


def test_separate_lists_are_the_splits():
    tones("wavs/a.wav", "wavs/b.wav", "wavs/c.wav")
    write("filelists/train_list.txt", "wavs/a.wav|One more time.", "wavs/b.wav|Two more times.")
    write("filelists/val_list.txt", "wavs/c.wav|Three more times.")
    assert [clip.split for clip in corpus_at("set").clips] == ["train", "train", "valid"]


@pytest.mark.parametrize(
    "header",
    [
        "Audio File;Spoken Text;Voice",
        "wav_path;normalized_text;spk_id",
        "CLIP;Texte;Reader",
        "file;Caption Text;speaker",
        "file;Text Prompt;speaker",
        "file;Song Description;speaker",
    ],
)
def test_headers_in_other_spellings_mean_the_same(header):
    tones("a.wav")
    write("metadata.csv", header, "a.wav;Good day.;Ana")
    assert [(clip.text, clip.speaker) for clip in corpus_at("set").clips] == [("Good day.", "Ana")]


def test_a_spreadsheets_error_is_a_bad_row_and_nan_may_be_an_artist():
    tones("a.wav", "b.wav")
    write("metadata.csv", "file_name,start,end,artist", "a.wav,#REF!,0.8,Bo", "b.wav,0.2,0.8,Nan")
    corpus = corpus_at("set")
    assert reasons(corpus) == {"metadata.csv": "bad row"}
    assert [(clip.start, clip.tags["artist"]) for clip in corpus.clips] == [(0.2, "Nan")]


def test_a_sidecar_places_its_clip_as_a_row_would():
    tones("a.wav", "b.wav")
    write("a.json", json.dumps({"description": "x", "split": "test", "start": 0.25, "end": 0.75, "weight": 3}))
    clip = corpus_at("set").clips[0]
    assert (clip.split, clip.start, clip.end, clip.weight) == ("test", 0.25, 0.75, 3)


ROWS = [
    ["file_name", "text", "speaker", "start", "end", "weight", "split"],
    ["a.wav", "One.", "Ana", "0", "0.5", "1", "train"],
    ["b.wav", "Two.", "Bo", "0.1", "0.9", "2", "valid"],
    ["c.wav", "Three.", "Bo", "", "", "", ""],
]
DEBRIS = [
    *("", "#REF!", "#N/A", "nan", "inf", "-1", "1e999", "9" * 400, "1:2:3:4", '="7"', "=A1", '"', "\0", "\n", ",", "|"),
    *("..", "/", "a.wav", "['x'", "{}", "\x1b[2J", "file_name", "text", "²", "x" * 5000),
]


@pytest.fixture(scope="module")
def three_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    for name in "abc":
        tone(folder / f"{name}.wav")
    return folder


@given(
    changes=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6), st.sampled_from(DEBRIS)), min_size=1, max_size=5)
)
def test_a_table_with_any_debris_is_refused_by_name_or_accounts_for_every_file(three_files, changes):
    rows = [list(row) for row in ROWS]
    for row, column, cell in changes:
        rows[row][column] = cell
    (three_files / "metadata.csv").write_text("\n".join(map(",".join, rows)), encoding="utf-8")
    try:
        corpus = corpus_at(three_files)
    except UserError as error:
        assert "metadata.csv" in str(error)
    else:
        assert count_files(corpus).found == 3
