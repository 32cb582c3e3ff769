"""A guessed or typed role is checked against the data, and what the data contradicts is never used."""

import json
import os
from pathlib import Path

import openpyxl
import pytest
from helpers import corpus_at, reasons, texts, tone

import audiotrain
from audiotrain.corpus.audit import Limits
from audiotrain.utils.errors import UserError

LINES = [
    "The kettle is on.",
    "Shut the gate behind you.",
    "Rain fell.",
    "Nobody fed the grey cat today.",
    "We walked to the mill.",
    "Bring a coat.",
]
SPEECH = Limits(transcripts=True)


def write(name, text):
    Path("set", name).parent.mkdir(parents=True, exist_ok=True)
    Path("set", name).write_text(text, encoding="utf-8")


def table(row, header="", name="metadata.csv"):
    """A row and a recording for each of the lines. `row` gives a row from its number and its line."""
    for number in range(len(LINES)):
        tone(f"set/u{number}.wav", seconds=1.5)
    write(name, header + "".join(f"{row(number, line)}\n" for number, line in enumerate(LINES)))


def spoken(corpus):
    return [clip.text for clip in corpus.clips]


def speakers(corpus):
    return {clip.speaker for clip in corpus.clips}


@pytest.mark.parametrize("limits", [SPEECH, Limits()])
@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_row_with_no_transcript_does_not_take_the_prompt(kind, limits):
    def row(number, line):
        if kind == "csv":
            return f"u{number}.wav,What did you do?,{line if number > 1 else ''}"
        transcription = {"transcription": line} if number > 1 else {}
        return json.dumps({"file": f"u{number}.wav", "prompt": "What did you do?", **transcription})

    table(row, "file,prompt,transcription\n" if kind == "csv" else "", f"metadata.{kind}")
    corpus = corpus_at("set", limits)
    assert [text for text in spoken(corpus) if text] == LINES[2:]
    assert [problem.reason for problem in corpus.problems] == ["no caption"] * 2


def test_an_empty_column_gives_way_to_a_caption_but_never_to_a_prompt_for_speech():
    table(lambda number, line: f"u{number}.wav,{line},", "file,prompt,text\n")
    assert spoken(corpus_at("set")) == LINES
    assert not corpus_at("set", SPEECH).clips


def test_a_transcript_under_another_name_is_better_than_a_description():
    table(lambda number, line: f"u{number}.wav,A calm voice.,{line}", "file,description,text_normalized\n")
    assert spoken(corpus_at("set", SPEECH)) == LINES


def test_a_column_whose_name_suggests_a_role_needs_values_that_fit_it():
    table(lambda number, line: f"u{number}.wav,{len(line.split())},0.9{number + 1},{line}", "file,words,voice,script\n")
    corpus = corpus_at("set", SPEECH)
    assert (spoken(corpus), speakers(corpus)) == (LINES, {""})


@pytest.mark.parametrize(
    "third",
    [
        len,
        lambda line: len(line.split()),
        lambda line: len(line) / 7,
        lambda line: 65 * len(line) + 400,
        lambda _: "en",
    ],
    ids=["characters", "words", "seconds", "milliseconds", "language"],
)
def test_a_measure_of_each_clip_is_not_its_speaker(third):
    table(lambda number, line: f"u{number}|{line}|{third(line)}")
    corpus = corpus_at("set", SPEECH)
    assert (spoken(corpus), speakers(corpus)) == (LINES, {""})


def test_numbers_that_repeat_are_speakers():
    table(lambda number, line: f"u{number}|{line}|{number % 3}")
    assert speakers(corpus_at("set", SPEECH)) == {"0", "1", "2"}


@pytest.mark.parametrize("row", ["u{0}|{1}|{0}", "u{0}|1.{0}5", "u{0}|p22{0}"])
def test_columns_that_fit_no_role_stop_the_command(cli, row):
    table(row.format)
    assert "datasource.columns" in cli("check", "set", code=2)


@pytest.mark.parametrize("name", ["metadata.csv", "train_list.txt"])
@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("columns=[file,speaker,text]", "column 2, named speaker, holds values such as 'The kettle is on.'"),
        ("columns=[file,text,speaker]", "column 3, named speaker, holds values such as '17'"),
        ("columns=[raw,text,file]", "column 3, named file"),
        ("columns=[file,text]", "every row has 3 columns"),
        ("text_column=file", "holds values such as 'u"),
    ],
)
def test_typed_columns_that_the_data_contradicts_stop_the_command(cli, name, typed, cause):
    table(lambda number, line: f"u{number}.wav|{line}|{len(line)}", name=name)
    assert cause in cli("check", "set", f"datasource.{typed}", code=2)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("Shut [disfluency] the gate [noise].", "Shut the gate."),
        ("<unk> Shut the {BREATH} gate, (laughs) please.", "Shut the gate, please."),
        ("[00:01] Speaker 1: Shut the gate.", "Shut the gate."),
        ("He [Oswald] shut it (at 10:30).", "He [Oswald] shut it (at 10:30)."),
        ("The music was noise .", "The music was noise ."),
    ],
)
def test_tags_in_a_transcript_are_not_words(written, said):
    tone("set/a.wav", seconds=1.5)
    write("a.txt", written)
    assert spoken(corpus_at("set", SPEECH)) == [said]
    assert spoken(corpus_at("set")) == [written]


TIMED = [(2 * number, 2 * number + 1.5, line) for number, line in enumerate(LINES[:3])]
WORDS = [
    {"text": f" {word}", "timestamp": [start + 0.3 * place, start + 0.3 * (place + 1)]}
    for start, _, line in TIMED
    for place, word in enumerate(line.split())
]
SEGMENTS = [{"start": start, "end": end, "text": f" {line}"} for start, end, line in TIMED]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("talk.json", json.dumps({"segments": SEGMENTS})),
        ("talk.json", json.dumps({"text": " ".join(LINES[:3]), "segments": SEGMENTS})),
        ("talk.json", json.dumps(SEGMENTS)),
        ("talk.json", json.dumps({"chunks": WORDS})),
        ("talk.txt", "".join("[00:{:06.3f} --> 00:{:06.3f}]  {}\n".format(*cue) for cue in TIMED)),
        ("talk.txt", "Detected language\n" + "".join("[{:.2f}s -> {:.2f}s] {}\n".format(*cue) for cue in TIMED)),
        ("talk.txt", "".join("1\n00:00:{:06.3f} --> 00:00:{:06.3f}\n{}\n\n".format(*cue) for cue in TIMED)),
    ],
    ids=["segments", "whisper", "list", "words", "console", "seconds", "subtitles"],
)
def test_a_recognisers_output_cuts_its_recording(name, content):
    tone("set/talk.wav", seconds=6)
    write(name, content)
    corpus = corpus_at("set", SPEECH)
    assert [(clip.start, clip.text) for clip in corpus.clips] == [(start, line) for start, _, line in TIMED]
    assert not corpus.problems


def test_speaker_labels_leave_the_text_and_several_speakers_are_reported():
    tone("set/talk.wav", seconds=3)
    write("talk.txt", "[SPEAKER_00]: The kettle is on.\n[SPEAKER_01]: Rain fell.\n")
    corpus = corpus_at("set", SPEECH)
    assert spoken(corpus) == ["The kettle is on. Rain fell."]
    assert reasons(corpus, dropped=False) == {"talk.wav": "several speakers"}


@pytest.mark.parametrize(
    "folders",
    [("en-US/0001_0300_General", "en-US/3001_3300_Shops"), ("rec 2024-01-05", "rec 2024-02-11"), ("en-US", "en-GB")],
)
def test_folders_of_prompts_dates_or_languages_are_one_speaker(folders):
    for folder in folders:
        tone(f"set/{folder}/a.wav")
        write(f"{folder}/a.txt", "Shut the gate.")
    assert speakers(corpus_at("set", SPEECH)) == {""}


def test_festival_prompts_are_read_for_each_voice():
    for voice in ("ana", "bo"):
        tone(f"set/{voice}/wav/a_01.wav", seconds=1.5)
        write(f"{voice}/etc/txt.done.data", f'( a_01 "Say \\"{voice}\\", please." )\n')
    corpus = corpus_at("set", SPEECH)
    assert (spoken(corpus), speakers(corpus)) == (['Say "ana", please.', 'Say "bo", please.'], {"ana", "bo"})
    assert spoken(corpus_at("set/bo/etc/txt.done.data")) == ['Say "bo", please.']


def test_a_header_of_two_levels_is_read():
    tone("set/audio/000/000002.wav")
    tone("set/audio/000/000005.wav")
    write(
        "tables/tracks.csv",
        ",album,album,artist,set,track,track,track\n,id,tags,name,split,genre_top,genres,tags\ntrack_id,,,,,,,\n"
        "2,5,['live'],Ana,training,Folk,[17],['calm']\n5,2,[],Bo,test,Rock,[12],[]\n",
    )
    clips = corpus_at("set").clips
    assert [(*map(clip.label, ("artist", "genre", "keywords")), clip.split) for clip in clips] == [
        ("Ana", "Folk", "calm", "train"),
        ("Bo", "Rock", "", "test"),
    ]


@pytest.mark.parametrize("header", ["id,text\n", "recording,text\n", ""])
def test_a_table_whose_names_nearly_match_is_shown_with_a_near_match(cli, header):
    tone("set/ana_a01_mic.wav")
    write("lines.csv", f"{header}a01,Shut the gate.\n")
    printed = cli("check", "set")
    assert "not read: lines.csv" in printed
    assert any("nearest" in line and "ana_a01_mic.wav" in line for line in printed.splitlines())


def test_text_in_an_unknown_format_that_names_the_audio_is_mentioned(cli):
    table(lambda number, line: f"<s> {line} </s> (u{number})", name="etc/all.trn")
    write("README.txt", "Recorded in May.")
    assert "not read: etc/all.trn. " in cli("check", "set")


def save_workbook(lines):
    book = openpyxl.Workbook()
    for row in [("file_name", "text", "weight"), *((f"u{number}.wav", line, 1) for number, line in enumerate(lines))]:
        book.active.append(row)
    book.save("set/metadata.xlsx")


def test_a_workbook_that_disagrees_with_the_csv_stops_the_command(cli):
    table("u{}.wav,{},1.0".format, "file_name,text,weight\n")
    save_workbook(LINES)
    assert spoken(audiotrain.check("set")) == LINES
    save_workbook([*LINES[:5], "Bring a goat."])
    assert "metadata.xlsx disagree, such as on u5.wav" in cli("check", "set", code=2)
    assert texts(corpus_at("set/metadata.xlsx"))["u5.wav"] == "Bring a goat."


def test_a_newer_spreadsheet_that_cannot_be_read_stops_the_command():
    table("u{}.wav,{}".format, "file_name,text\n")
    write("metadata.ods", "corrections")
    os.utime("set/metadata.csv", (0, 0))
    with pytest.raises(UserError, match=r"metadata\.ods was saved after metadata\.csv"):
        corpus_at("set")


def test_a_count_of_characters_is_no_speaker_after_a_text_was_corrected():
    table(lambda number, line: f"u{number}|{line if number else 'Put the kettle on the stove.'}|{len(line)}")
    assert speakers(corpus_at("set", SPEECH)) == {""}


def test_a_recognisers_line_with_a_broken_time_is_a_bad_row():
    tone("set/talk.wav", seconds=4)
    write("talk.txt", "[00:00.000 --> 00:01.500]\u00a0The kettle is on.\n[00:02.0OO --> 00:03.500] Rain fell.\n")
    corpus = corpus_at("set", SPEECH)
    assert (spoken(corpus), reasons(corpus)) == (LINES[:1], {"talk.txt": "bad row"})


def test_a_header_with_text_and_speaker_swapped_is_refused():
    table(lambda number, line: f"u{number}.wav,{line},anna", "file_name,speaker,text\n")
    with pytest.raises(UserError, match="Swap the two names"):
        audiotrain.check("set", "tts/mini")


@pytest.mark.parametrize(("tag", "values"), [("date", ["2024-03-01", "2024-03-02"]), ("style", ["happy", "Sad"])])
def test_dates_and_moods_are_no_speakers(tag, values):
    table(lambda number, line: f"u{number}.wav|{line}|{values[number % 2]}")
    clips = audiotrain.check("set", "tts/mini").clips
    assert {(clip.speaker, clip.tags[tag]) for clip in clips} == {("", value) for value in values}


@pytest.mark.parametrize(
    ("folders", "as_sources", "speakers"),
    [
        (["anna/recordings", "petr/recordings"], True, {"anna", "petr"}),
        (["day1", "day2"], True, {""}),
        (["anna_2024-03-01", "anna_2024-03-02", "petr_2024-03-02"], False, {"anna", "petr"}),
        (["2024-03-01", "2024-03-02"], False, {""}),
    ],
)
def test_people_in_folders_of_their_own_are_not_one_voice(folders, as_sources, speakers):
    for folder, line in zip(folders, LINES, strict=False):
        tone(f"set/{folder}/a.wav", seconds=1.5)
        write(f"{folder}/a.txt", line)
    sources = [f"set/{folder}" for folder in folders] if as_sources else "set"
    assert {clip.speaker for clip in audiotrain.check(sources, "tts/mini").clips} == speakers
