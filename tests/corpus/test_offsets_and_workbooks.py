import datetime
import json
from pathlib import Path

import openpyxl
import pytest
from helpers import corpus_at, tone

from audiotrain.utils.errors import UserError


def manifest(*rows):
    tone("data/long.wav", 3)
    lines = [json.dumps({"audio_filepath": "long.wav", "text": "Words"} | row) for row in rows]
    Path("data/manifest.json").write_text("\n".join(lines))
    return corpus_at("data/manifest.json")


def workbook(*rows):
    book = openpyxl.Workbook()
    book.active.append(["A cover sheet"])
    sheet = book.create_sheet("Clips")
    for row in rows:
        sheet.append(row)
    book.save("data/metadata.xlsx")
    return corpus_at("data")


def test_an_offset_and_a_duration_are_a_segment():
    corpus = manifest({"offset": 0, "duration": 1}, {"offset": 1, "duration": 0.5}, {"offset": 2.5})
    assert [(clip.start, clip.duration, clip.tags) for clip in corpus.clips] == [
        (0, 1, {}),
        (1, 0.5, {}),
        (2.5, 0.5, {}),
    ]
    assert not corpus.problems


@pytest.mark.parametrize("offset", [0, None])
def test_no_offset_and_the_files_own_length_are_the_whole_file(offset):
    (clip,) = manifest({"offset": offset, "duration": 2.99}).clips
    assert not clip.is_segment
    assert clip.duration == 3


@pytest.mark.parametrize("offset", ["soon", -1, "#REF!"])
def test_an_offset_that_is_no_time_makes_a_bad_row(offset):
    corpus = manifest({"offset": offset, "duration": 1})
    assert not corpus.clips
    assert "offset" in corpus.problems[0].detail


def test_a_workbook_reads_as_its_table_does():
    tone("data/007.wav", 3)
    corpus = workbook(
        ["My recordings"],
        [],
        ["File Name", "Text", "Start", "End", "BPM"],
        [7, 'She said "go",\nand\twent', datetime.time(0, 0, 1), 2.5, 120.0],
        [7, 1984, 0, datetime.timedelta(seconds=1)],
    )
    assert [(clip.text, clip.start, clip.end, clip.tags) for clip in corpus.clips] == [
        ("1984", 0, 1, {}),
        ('She said "go", and went', 1, 2.5, {"bpm": "120"}),
    ]


def test_a_failed_formula_is_a_bad_row_with_its_number():
    tone("data/a.wav", 3)
    corpus = workbook(["file", "text", "start", "end"], ["a.wav", "Hi", 0, 1], ["a.wav", "Ho", "#REF!", 2])
    assert [problem.detail[:6] for problem in corpus.problems] == ["line 3"]


def test_a_damaged_workbook_is_named():
    tone("data/a.wav")
    Path("data/metadata.xlsx").write_bytes(b"PK\x03\x04 and no more")
    with pytest.raises(UserError, match=r"metadata\.xlsx: it is not a whole workbook"):
        corpus_at("data")
