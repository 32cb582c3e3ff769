import csv
import gzip
import io
import json
import shutil
import unicodedata
from pathlib import Path

import pytest
from helpers import corpus_at, reasons, texts, tone
from hypothesis import given, settings
from hypothesis import strategies as st

from audiotrain.corpus import textfiles
from audiotrain.corpus.fields import clean
from audiotrain.corpus.load import read_layout
from audiotrain.corpus.reading import Reading
from audiotrain.utils.errors import UserError

CLEAN = {"a.wav": "Café, très calme.", "b.1.wav": "Deux; trois."}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("table")
    for name in ("a.wav", "b.1.wav", "c.wav", "é.wav"):
        tone(root / "wavs" / name)
    return root


def table(folder, content, name="metadata.csv", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return corpus_at(folder / name, **options)


CELL = st.text(st.sampled_from([*"ab ,;|\t\"'\n#é“”你ि"]), min_size=1, max_size=12).filter(str.strip)


@given(
    captions=st.lists(CELL, min_size=3, max_size=3),
    separator=st.sampled_from(",;|\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    above=st.sampled_from(["", "My songs, 2026\n\n", "sep={}\n", "{0}{0}\n"]),
    header=st.sampled_from([("file_name", "text"), (" File Name ", "CAPTION"), ("fileName", "Description")]),
    name=st.sampled_from(["wavs/{}.wav", "wavs\\{}.wav", "{}", "{}.WAV", "C:\\Me\\set\\wavs\\{}.wav", "/old/{}.wav"]),
    trailing=st.integers(0, 2),
    text_first=st.booleans(),
)
def test_a_table_saved_any_way_gives_the_same_clips(
    folder, captions, separator, ending, encoding, quoting, above, header, name, trailing, text_first
):
    stems = ("a", "b.1", "c")
    out = io.StringIO()
    for row in [header, *zip(map(name.format, stems), captions, strict=True)]:
        cells = list(reversed(row) if text_first else row)
        cells += [""] * trailing
        csv.writer(out, delimiter=separator, lineterminator="\n", quoting=quoting).writerows([cells, []])
    mark = "\ufeff" if encoding == "utf-16-be" else ""  # As Notepad saves it.
    corpus = table(folder, (mark + above.format(separator) + out.getvalue()).replace("\n", ending).encode(encoding))
    assert texts(corpus) == {f"{stem}.wav": clean(text) for stem, text in zip(stems, captions, strict=True)}
    assert not reasons(corpus)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_byte_order_mark(folder, encoding):
    content = "file_name,text\r\na.wav,a café band\r\nc.wav,slow piano\r\n".encode(encoding)
    assert texts(table(folder, content)) == {"a.wav": "a café band", "c.wav": "slow piano"}


@given(st.lists(st.text('ab ",.;', min_size=1, max_size=10).filter(str.strip), min_size=3, max_size=3))
def test_in_a_pipe_table_one_line_is_one_record_whatever_its_quotes(folder, lines):
    lines[0] += '"x'  # No program that quotes would write this.
    rows = [f"{stem}|{line}|{line}\n" for stem, line in zip(("a", "b.1", "c"), lines, strict=True)]
    assert list(texts(table(folder, "".join(rows))).values()) == [clean(line) for line in lines]


@settings(max_examples=25)
@given(st.binary(max_size=60) | st.text('a.wv,|;"\n\tfile_name{}[]:1', max_size=60).map(str.encode))
def test_any_bytes_give_clips_problems_or_a_plain_error(folder, content):
    for name in ("metadata.csv", "data.jsonl", "wav.scp", "cuts.json"):
        try:
            corpus = table(folder, content, name)
        except UserError as error:
            assert name in str(error)
        else:
            assert all(Path(clip.path).is_file() for clip in corpus.clips)


@pytest.mark.parametrize(
    "content",
    [
        "a|Café, très calme.\nb.1|Deux; trois.\n",
        "\ufeffa | Café, très calme. \r\n\r\n b.1 | Deux; trois.\r\n\r\n",
        "a|Cafe, tres calme.|Café, très calme.\nb.1|Deux; trois.|\n",
        "a|Cafe, tres calme.|Café, très calme.\nb.1|Deux; trois.\n",
        "Café, très calme.|wavs/a.wav\nDeux; trois.|wavs/b.1.wav\n",
        "audio_file|text\nwavs/a.wav|Café, très calme.\nwavs/b.1.wav|Deux; trois.",
        "My corpus\na\tCafé, très calme.\t\nb.1\tDeux; trois.\t\n",
        'a;Café, très calme.\nb.1;"Deux; trois."\n',
        "file_name,text\na.wav,Café, très calme.\nfile_name,text\nb.1.wav,Deux; trois.\n",
        unicodedata.normalize("NFD", "a|Café, très calme.\nb.1|Deux; trois.\n"),
        "a|Café, très calme.\nb.1|Deux; trois.\n".encode("cp1252"),
        gzip.compress("a|Café, très calme.\nb.1|Deux; trois.\n".encode(), mtime=0),
    ],
)
def test_typed_tables_give_the_clips_of_the_clean_one(folder, content):
    assert texts(table(folder, content)) == CLEAN


@pytest.mark.parametrize("header", ["", "audio_file|text\n"])
def test_a_lone_quote_swallows_no_lines(folder, header):
    corpus = table(folder, header + 'a|"It began\nb.1|and went on\nc|and ended."\n')
    assert list(texts(corpus).values()) == ['"It began', "and went on", 'and ended."']


def test_the_real_ljspeech_table_keeps_every_line_and_quote(data):
    shutil.copy(data / "layouts/ljspeech-full-metadata/metadata.csv", ".")
    rows = [line.split("|") for line in Path("metadata.csv").read_text().splitlines()]
    Path("wavs").mkdir()
    for name, *_ in rows:
        Path(f"wavs/{name}.wav").touch()
    _, clips = read_layout(str(Path.cwd()), Reading())
    assert [clip.text for clip in clips] == [" ".join(row[2].split()) for row in rows]
    assert len(clips) == 13100


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("a|Ana|Hello there.\nc|Bo|Good day.", "file|speaker|text"),
        ("a|Hello there.|Ana\nc|Good day.|Bo", "file|text|speaker"),
    ],
)
def test_three_columns_are_told_apart_by_their_values_and_the_choice_printed(folder, content, columns):
    corpus = table(folder, content)
    assert [(clip.speaker, clip.text) for clip in corpus.clips] == [("Ana", "Hello there."), ("Bo", "Good day.")]
    assert columns in corpus.notes[0]


def test_truly_ambiguous_columns_are_refused_until_they_are_named(folder):
    with pytest.raises(UserError, match=r"metadata\.csv, line 1.*datasource\.columns"):
        table(folder, "a|zero|george\nc|one|theo")
    corpus = table(folder, "a|zero|george\nc|one|theo", columns=["file", "text", "speaker"])
    assert (corpus.clips[0].text, corpus.clips[0].speaker) == ("zero", "george")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("song,words\nx,y\n", "metadata.csv"),
        ("file_name,text,Text\na.wav,x,y\n", "line 1: two columns are named text"),
        ("file_name,text\na.wav,é\n".encode() + "c.wav,é\n".encode("cp1252"), "line 3 is not UTF-8"),
        (b"PK\x03\x04....", "spreadsheet"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(folder, content, message):
    try:
        corpus = table(folder, content)
    except UserError as error:
        assert message in str(error)
    else:
        assert not corpus.clips
        assert message in corpus.problems[0].detail


def test_a_row_that_does_not_fit_is_dropped_with_its_line(folder):
    corpus = table(folder, "file_name,text,weight\na.wav,calm, slow,1\nb.1.wav,ok,heavy\nc.wav,fine,2\n")
    assert texts(corpus) == {"c.wav": "fine"}
    assert [problem.detail[:6] for problem in corpus.problems] == ["line 2", "line 3"]


def test_decimal_commas_and_spreadsheet_numbers_are_read(folder):
    (clip,) = table(folder, "file;start;end;weight;bpm;sample rate\na;0,25;0:00,75;1.234,5;120,0;8.000\n").clips
    assert (clip.start, clip.duration, clip.weight, clip.tags) == (0.25, 0.5, 1234.5, {"bpm": "120"})


@pytest.mark.parametrize(
    ("text", "page"),
    [
        ("Příliš žluťoučký kůň", "cp1250"),
        ("Привет, как дела", "cp1251"),
        ("今日はいい天気です", "cp932"),
        ("mañana", "cp1252"),
    ],
)
def test_a_windows_code_page_is_guessed_and_the_guess_reported(folder, text, page):
    corpus = table(folder, f"a|{text}\n".encode(page))
    assert texts(corpus) == {"a.wav": text}
    assert page in corpus.problems[0].detail


def test_a_code_page_can_be_given(folder):
    assert texts(table(folder, "a|čaj\n".encode("cp1250"), encoding="cp1250")) == {"a.wav": "čaj"}


def test_a_file_name_in_another_unicode_form_is_found(folder):
    assert texts(table(folder, unicodedata.normalize("NFD", "é.wav|x\n"))) == {"é.wav": "x"}


def test_a_wrong_extension_gives_the_count_the_path_tried_and_the_near_match(folder, cli):
    (folder / "metadata.csv").write_text("file_name,text\nwavs/a.mp3,x\nwavs/c.mp3,y\n")
    printed = cli("check", folder / "metadata.csv", code=2)
    assert all(
        part in printed for part in ("missing: 2", f"{folder}/wavs/a.mp3", f"nearest file is {folder}/wavs/a.wav")
    )


def test_a_namesake_in_another_folder_is_never_taken_for_a_missing_file():
    for name in ("ana/1.wav", "bo/2.wav", "cy/2.wav"):
        tone(f"set/{name}")
    corpus = table(Path("set"), "file_name,text\nbo/1.wav,x\ndee/1.wav,y\n2.wav,z\n/old/cy/2.wav,right\n")
    assert [(clip.path[-8:], clip.text) for clip in corpus.clips] == [("cy/2.wav", "right")]
    assert "it could be" in corpus.problems[2].detail


def test_jsonl_and_parquet_tables_give_the_same_clips(folder):
    import pyarrow.parquet

    rows = [{"file_name": f"wavs/{name}", "caption": text, "moods": ["a", "b"]} for name, text in CLEAN.items()]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "x.parquet")
    lines = table(folder, "\n".join([*map(json.dumps, rows), "{broken"]), "x.jsonl")
    assert texts(lines) == texts(corpus_at(folder / "x.parquet")) == CLEAN
    assert lines.clips[0].tags == {"moods": "a, b"}
    assert "line 3" in lines.problems[0].detail


def test_the_text_column_can_be_chosen(folder):
    assert texts(table(folder, "file_name,text,Notes\na.wav,x,y\n", text_column="notes")) == {"a.wav": "y"}
    with pytest.raises(UserError, match="Did you mean notes"):
        table(folder, "file_name,text,Notes\na.wav,x,y\n", text_column="note")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (lambda: b"a|" + b"x" * 5_000_000, "metadata.csv", "line 1 is over the limit"),
        (lambda: b"[" * 100_000, "cuts.json", "nested past the limit"),
        (lambda: gzip.compress(b"\n" * 70_000_000), "data.jsonl.gz", "unpacks past the limit"),
    ],
)
def test_input_past_a_limit_is_refused(folder, content, name, message):
    with pytest.raises(UserError, match=message):
        table(folder, content(), name)


@pytest.mark.parametrize(
    "content",
    [
        "file_name,text,artist,,\na.wav,one,Ana,,check this\nc.wav,two,Bo,,\n",
        "file_name,text,\na.wav,one,check this\nc.wav,two,\n",
    ],
)
def test_notes_in_last_columns_that_have_no_name_are_passed_over(folder, content):
    assert texts(table(folder, content)) == {"a.wav": "one", "c.wav": "two"}


@pytest.mark.parametrize("name", ["metadata.csv", "train_list.txt", "data.jsonl"])
@pytest.mark.parametrize("file", ["a.wav", "/another/machine/a.wav", "gone.wav"])
def test_a_table_is_parsed_once_whatever_is_guessed_about_it(name, file, monkeypatch):
    tone("set/a.wav")
    is_json = name.endswith("jsonl")
    Path("set", name).write_text(json.dumps({"path": file, "text": "Calm."}) if is_json else f"{file}|Calm.\n")
    opened = []
    read_text = textfiles.read_text
    monkeypatch.setattr(textfiles, "read_text", lambda path, *rest: opened.append(path) or read_text(path, *rest))
    assert ("Calm." in texts(corpus_at("set")).values()) == (file != "gone.wav")
    assert opened == [str(Path("set", name).absolute())]
