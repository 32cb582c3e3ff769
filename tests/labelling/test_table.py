import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import corpus_at

from audiotrain.labelling.base import Row, model_labelled
from audiotrain.labelling.csv_file import CsvFile
from audiotrain.labelling.table import LabelTable
from audiotrain.utils.destinations import check_labels_folder
from audiotrain.utils.errors import UserError

TABLE = Path("out/metadata.csv")
FIRST = ["Één", "=SUM(A1)", "Three", "Four"]
SECOND = ["uno", "dos", "tres", "cuatro"]
RATE = 8000


def record(path="audio/talk.wav", seconds=slice(0, 13), seed=0, gain=1.0, title=""):
    """Some seconds of a hum whose loudness changes as that of syllables does. A seed stands for a performance."""
    loudness = np.random.default_rng(seed).uniform(0, 0.7, 130).repeat(RATE // 10) ** 2
    samples = gain * loudness * np.sin(np.arange(len(loudness)) / 4)
    Path(path).parent.mkdir(exist_ok=True)
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        file.title = title or "untitled"
        file.write(samples[round(seconds.start * RATE) : round(seconds.stop * RATE)])


def delete_row(text):
    TABLE.write_text("".join(line for line in TABLE.read_text().splitlines(keepends=True) if text not in line))


def as_an_older_record():
    path = Path("out/.audiotrain-labels.json")
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({key: stored[key] for key in ("written", "expected", "removed", "digests")}))


def is_up_to_date():
    return LabelTable(Path("out")).is_up_to_date(corpus_at("audio").clips)


def label(texts, shift=0.0, folder="audio"):
    if not Path(folder).exists():
        record(f"{folder}/talk.wav")
    recordings = corpus_at(folder).clips
    times = [{"start": f"{3 * n + shift:.2f}", "end": f"{3 * n + 2.5 + shift:.2f}"} for n in range(len(texts))]
    fields = [span | {"text": text, "confidence": "0.50", "flag": ""} for span, text in zip(times, texts, strict=True)]
    table = LabelTable(Path("out").absolute())
    table.claim("speech")
    table.update(recordings, [Row(clip, row | model_labelled("a model")) for clip in recordings for row in fields])
    return [clip.text for clip in corpus_at("out").clips]


def edit(old, new):
    assert old in TABLE.read_text()
    TABLE.write_text(TABLE.read_text().replace(old, new))


def save_as_a_spreadsheet(separator, encoding):
    """Sorted anew, with its own numbers, quotes and line ends."""
    header, *rows = csv.reader(io.StringIO(TABLE.read_text("utf-8-sig")))
    for row in rows:
        for column in (1, 2, 4):
            row[column] = f"{float(row[column]):g}".replace(".", "," if separator == ";" else ".")
    with open(TABLE, "w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([header, *reversed(rows)])


def test_the_table_trains_as_written_and_holds_no_formula():
    assert label(FIRST) == FIRST
    assert ",'=SUM(A1)," in TABLE.read_text()
    assert TABLE.read_bytes().startswith(b"\xef\xbb\xbffile_name,")
    assert label(SECOND) == SECOND


@pytest.mark.parametrize("saved_as", [None, (",", "utf-8"), (";", "cp1252"), ("\t", "utf-16")])
def test_corrections_and_removals_outlast_any_later_labels(saved_as):
    label(FIRST)
    edit("Three", "Trois, corrigé")
    edit("Trois, corrigé", '"Trois, corrigé"')
    TABLE.write_text("".join(TABLE.read_text().splitlines(keepends=True)[:-1]))
    if saved_as:
        save_as_a_spreadsheet(*saved_as)
    for shift in (0.1, 0.2):
        assert label(SECOND, shift) == ["uno", "dos", "Trois, corrigé"]


def test_a_moved_cut_and_a_column_of_ones_own_are_corrections():
    label(FIRST)
    edit("0.00,2.50", "0.40,2.50")
    edit("labelled_by\n", "labelled_by,notes\n")
    TABLE.write_text(TABLE.read_text().rstrip() + ",checked\n")
    assert label(SECOND) == ["Één", "dos", "tres", "Four"]
    assert "checked" in TABLE.read_text()


def test_corrections_follow_a_recording_that_has_moved():
    label(FIRST)
    edit("Three", "Mine")
    Path("audio").rename("moved")
    assert label(SECOND, folder="moved") == ["uno", "dos", "Mine", "cuatro"]


def test_another_recording_adds_its_rows():
    label(FIRST)
    assert label(SECOND, folder="more") == FIRST + SECOND


@pytest.mark.parametrize("failing", ["the table", "the last record"])
def test_a_kill_between_the_writes_loses_nothing(failing, monkeypatch):
    label(FIRST[:3])
    edit("Three", "Mine")
    write_table = CsvFile.write

    def killed(table, rows):
        if failing == "the last record":
            write_table(table, rows)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(CsvFile, "write", killed)
        label(SECOND)
    assert label(["a", "b", "c", "d"]) == ["a", "b", "Mine", "d"]


def test_a_row_that_cannot_be_read_stops_it_before_anything_is_lost():
    label(FIRST)
    edit("3.00", "three")
    before = TABLE.read_bytes()
    with pytest.raises(UserError, match="line 3: start is 'three'"):
        label(SECOND)
    assert TABLE.read_bytes() == before


@pytest.mark.parametrize("is_older", [False, True])
def test_an_edited_recording_is_noticed_on_every_read(cli, is_older):
    label(FIRST)
    if is_older:
        as_an_older_record()
    assert len(corpus_at("out").clips) == 4
    assert is_up_to_date()
    record(seconds=slice(0.5, 13))
    assert not corpus_at("out").clips
    assert not is_up_to_date()
    printed = cli("check", "out", code=2)
    assert "talk.wav" in printed
    assert "Run `label` again" in printed


def test_a_retagged_recording_keeps_its_labels():
    label(FIRST)
    before = Path("audio/talk.wav").read_bytes()
    record(title="A new title")
    assert Path("audio/talk.wav").read_bytes() != before
    assert [clip.text for clip in corpus_at("out").clips] == FIRST
    assert is_up_to_date()


def test_corrections_and_removals_move_with_their_audio_when_the_start_is_trimmed():
    label(FIRST)
    delete_row("SUM")
    edit("Three", "Mine")
    record(seconds=slice(2.993, 13), gain=0.4)
    for _ in range(2):
        assert label(["dos", "tres", "cuatro"]) == ["Mine", "cuatro"]
    assert corpus_at("out").clips[0].start == pytest.approx(3.0, abs=0.03)


@pytest.mark.parametrize("change", [{"seconds": slice(0, 8.1)}, {"seed": 1}])
def test_a_correction_whose_audio_is_gone_is_saved_and_not_applied(change, capsys):
    label(FIRST)
    edit("Three", "Mine")
    record(**change)
    assert label(SECOND[:3]) == SECOND[:3]
    assert "unplaced_corrections.log" in capsys.readouterr().err
    assert "6.00\t8.50\tMine" in Path("out/unplaced_corrections.log").read_text()


def test_with_an_older_record_a_correction_stays_only_where_the_cuts_do():
    label(FIRST)
    edit("Three", "Mine")
    as_an_older_record()
    record(title="A new title")
    assert label(SECOND) == ["uno", "dos", "Mine", "cuatro"]
    as_an_older_record()
    record(seconds=slice(0.5, 13))
    assert label(SECOND, shift=0.1) == SECOND
    assert "Mine" in Path("out/unplaced_corrections.log").read_text()


def test_rows_leave_with_their_recording_and_come_back_corrected():
    label(["one"])
    edit("one", "Mine")
    record("audio/walk.wav", seed=1)
    assert not is_up_to_date()
    assert label(["two"]) == ["Mine", "two"]
    Path("audio/talk.wav").rename("away.wav")
    assert not is_up_to_date()
    assert label(["two"]) == ["two"]
    assert is_up_to_date()
    assert not corpus_at("out").problems
    Path("away.wav").rename("audio/talk.wav")
    assert not is_up_to_date()
    assert label(["two"]) == ["Mine", "two"]


def test_a_correction_follows_a_recording_that_takes_anothers_name():
    record("audio/1.wav", seed=1)
    record("audio/2.wav", seed=2)
    label(["one"])
    edit("1.wav,0.00,2.50,one", "1.wav,0.00,2.50,First")
    edit("2.wav,0.00,2.50,one", "2.wav,0.00,2.50,Second")
    Path("audio/2.wav").replace("audio/1.wav")
    assert label(["one"]) == ["Second"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8"])
def test_labelling_again_changes_only_the_models_cells(encoding):
    label(["Één", "Two", "Three"])
    lines = [
        '"File Name";Start;End;;Text;My Notes (été);Confidence;Empty;Labelled By',
        '../audio/talk.wav;6;8,5;x;Corrigé;"two\nlines";0,5;;model-labelled by a model',
        ";;;;;;;;",
        '"../audio/talk.wav";3;5,5;;"Two";;0,5;;model-labelled by a model',
        "../audio/talk.wav;0;2,5;;Één;;0,5;;model-labelled by a model",
        "",
    ]
    saved = "\r\n".join(lines)
    TABLE.write_bytes(saved.encode(encoding))
    label(["Één; née", "Two", "Three", "Four"])
    added = "../audio/talk.wav;9,00;11,50;;Four;;0,50;;model-labelled by a model\r\n"
    assert TABLE.read_bytes() == (saved.replace("Één", '"Één; née"') + added).encode(encoding)
    assert label(["Řeka", "Two", "Three", "Four"]) == ["Řeka", "Two", "Corrigé", "Four"]


def test_without_its_record_every_row_is_kept():
    label(FIRST)
    Path("out/.audiotrain-labels.json").unlink()
    check_labels_folder(Path("out"), data=[])
    assert label(SECOND) == FIRST


def test_a_table_of_speech_is_not_filled_with_music():
    label(FIRST)
    with pytest.raises(UserError, match="does not hold labels of music"):
        LabelTable(Path("out").absolute()).claim("music")


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (["main", "other", "main"], ["main", "other", "main", "other", "other 2"]),
        (["", "", ""], ["main", "main", "main", "other", "other 2"]),
    ],
)
def test_a_voice_keeps_its_name_when_another_comes_to_speak_most(first, expected):
    def label_as(speakers_by_file):
        recordings = corpus_at("audio").clips
        rows = [
            Row(clip, {"start": f"{3 * n}", "end": f"{3 * n + 2}", "text": f"Line {n}", "speaker": speaker, "flag": ""})
            for clip, speakers in zip(recordings, speakers_by_file, strict=True)
            for n, speaker in enumerate(speakers)
        ]
        table = LabelTable(Path("out").absolute())
        table.claim()
        return [row["speaker"] for row in table.update(recordings, rows).rows]

    record("audio/a.wav")
    label_as([first])
    edit("Line 0", "Corrected")
    record("audio/b.wav", seed=1)
    swapped = ["main" if speaker == "other" else "other" for speaker in first]
    assert label_as([swapped, ["main", "other 2"]]) == expected
