import csv
import io
from pathlib import Path

import pytest
from helpers import corpus_at, tone

from audiotrain.errors import UserError
from audiotrain.files.destinations import check_labels_folder
from audiotrain.labelling.rows import Row, model_labelled
from audiotrain.labelling.table import LabelTable

TABLE = Path("out/metadata.csv")
FIRST = ["Één", "=SUM(A1)", "Three", "Four"]
SECOND = ["uno", "dos", "tres", "cuatro"]


def label(texts, shift=0.0, folder="audio"):
    if not Path(folder).exists():
        tone(f"{folder}/talk.wav", 13)
    (recording,) = corpus_at(folder).clips
    times = [{"start": f"{3 * n + shift:.2f}", "end": f"{3 * n + 2.5 + shift:.2f}"} for n in range(len(texts))]
    fields = [span | {"text": text, "confidence": "0.50", "flag": ""} for span, text in zip(times, texts, strict=True)]
    table = LabelTable(Path("out").absolute())
    table.claim("speech")
    table.update([recording], [Row(recording, row | model_labelled("a model")) for row in fields])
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
    write_table = LabelTable._write_table

    def killed(table, rows):
        if failing == "the last record":
            write_table(table, rows)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(LabelTable, "_write_table", killed)
        label(SECOND)
    assert label(["a", "b", "c", "d"]) == ["a", "b", "Mine", "d"]


def test_a_row_that_cannot_be_read_stops_it_before_anything_is_lost():
    label(FIRST)
    edit("3.00", "three")
    before = TABLE.read_bytes()
    with pytest.raises(UserError, match="line 3: start is 'three'"):
        label(SECOND)
    assert TABLE.read_bytes() == before


def test_corrected_rows_of_an_edited_recording_are_pointed_out(capsys):
    label(FIRST)
    edit("Three", "Mine")
    tone("audio/talk.wav", 15)
    label(SECOND)
    assert "mend your corrected rows, which start at 6.00 s" in capsys.readouterr().err


def test_without_its_record_every_row_is_kept():
    label(FIRST)
    Path("out/.audiotrain-labels.json").unlink()
    check_labels_folder(Path("out"), data=[])
    assert label(SECOND) == FIRST


def test_a_table_of_speech_is_not_filled_with_music():
    label(FIRST)
    with pytest.raises(UserError, match="does not hold labels of music"):
        LabelTable(Path("out").absolute()).claim("music")
