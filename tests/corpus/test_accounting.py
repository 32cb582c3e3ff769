"""Every audio file is used or counted, and each guess is said and can be turned off."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import corpus_at, reasons, texts, tone

import audiotrain
from audiotrain.corpus.summary import count_files


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def spoken(*names, text="Shut the gate."):
    for name in names:
        write(tone(f"set/{name}.wav").with_suffix(".txt"), text)


def as_speech(*overrides):
    return audiotrain.check("set", "tts/mini", list(overrides))


def notes(corpus):
    return "\n".join(corpus.notes)


def test_files_used_and_left_out_add_up_to_those_on_the_disk(cli):
    for name in ("a", "b", "unlisted", ".hidden", "__MACOSX/._a"):
        tone(f"set/{name}.wav")
    tone("set/short.wav", seconds=0.01)
    write("set/broken.wav", "not audio")
    write("set/metadata.csv", "file_name,text,start\na.wav,x,\nb.wav,x,#REF!\nshort.wav,x,\nbroken.wav,x,\ngone.wav,x,")
    account = count_files(corpus_at("set"))
    assert account.used == 1
    assert {Path(path).name: reason for path, reason in account.left_out.items()} == {
        "b.wav": "in a bad row",
        "unlisted.wav": "not listed in a manifest",
        ".hidden.wav": "hidden",
        "._a.wav": "hidden",
        "short.wav": "too short",
        "broken.wav": "unreadable",
    }
    assert "7 on the disk: 1 used" in cli("check", "set")


@pytest.mark.parametrize("name", ["b.wav", "b"])
def test_a_file_whose_row_has_too_many_cells_is_not_called_unlisted(name):
    tone("set/a.wav")
    tone("set/c.wav")
    lost = tone("set/b.wav")
    write("set/metadata.csv", f"file_name,text,artist\na.wav,x,Ana\n{name},one, two,Ana\nc.wav,x,Ana")
    assert count_files(corpus_at("set")).left_out == {str(lost.absolute()): "in a bad row"}


def test_titles_that_start_with_a_dot_are_clips():
    for name in ("...And Then/one.wav", ".38 Live/x.wav", "...so it goes.wav", ".git/lfs/object.wav"):
        tone(f"set/{name}")
    assert set(texts(corpus_at("set"))) == {"one.wav", "x.wav", "...so it goes.wav"}


def test_a_run_inside_its_own_data_resumes(train, songs):
    shutil.copytree(songs, ".", dirs_exist_ok=True)
    inside = ("generate.every_steps=2", "cache.path=cache")
    train(*inside, dset=".", run="runs/a")
    printed = train(*inside, "optim.steps=5", dset=".", run="runs/a")
    assert "resuming from step 4" in printed
    assert "left out as made by a run" in printed


@pytest.mark.slow
def test_a_run_on_two_sources_resumes_after_one_has_moved(train, songs):
    shutil.copytree(songs, "p")
    tone("q/a.wav")
    train(dset="[p,q]")
    shutil.move("p", "z")
    assert "resuming from step 4" in train("optim.steps=5", dset="[z,q]")


def test_a_row_never_takes_a_namesake_from_a_folder_that_the_other_rows_are_not_in():
    for name in ("002.wav", "003.wav", "bob/001.wav"):
        tone(f"set/{name}")
    write("set/metadata.csv", "file_name,text\n001.wav,Alice's\n002.wav,two\n003.wav,three")
    corpus = corpus_at("set")
    assert texts(corpus) == {"002.wav": "two", "003.wav": "three"}
    assert reasons(corpus) == {"001.wav": "missing"}
    assert "bob/001.wav" in corpus.problems[0].detail


def test_a_misspelt_row_is_missing_with_its_near_match():
    tone("set/take_01.wav")
    tone("set/other.wav")
    write("set/metadata.csv", "file_name,text\ntake-01.wav,one\nother.wav,two")
    assert re.search(r"the nearest file is .*take_01\.wav", corpus_at("set").problems[0].detail)


def test_finding_files_by_name_is_said_and_can_be_turned_off():
    tone("set/a.wav")
    tone("set/b.wav")
    write("set/metadata.csv", "file_name,text\n/elsewhere/a.wav,one\nb.wav,two")
    assert "datasource.guess.files=false" in notes(audiotrain.check("set"))
    assert texts(audiotrain.check("set", overrides=["datasource.guess.files=false"])) == {"b.wav": "two"}


def test_names_that_differ_only_in_case_keep_their_own_captions():
    spoken("Am", text="minor")
    spoken("AM", text="major")
    tone("set/am.wav")
    assert texts(corpus_at("set")) == {"Am.wav": "minor", "AM.wav": "major", "am.wav": ""}


def test_speakers_come_from_folders_unless_that_is_turned_off():
    spoken("SPK1/a", "SPK1/b", "SPK2/a")
    assert [clip.speaker for clip in as_speech().clips] == ["SPK1", "SPK1", "SPK2"]
    assert "datasource.guess.speakers=false" in notes(as_speech())
    assert {clip.speaker for clip in as_speech("datasource.guess.speakers=false").clips} == {""}


def test_folders_that_look_like_sittings_are_one_voice_unless_asked():
    spoken("day1/a", "day2/a")
    assert {clip.speaker for clip in as_speech().clips} == {""}
    assert "datasource.guess.speakers=true" in notes(as_speech())
    assert {clip.speaker for clip in as_speech("datasource.guess.speakers=true").clips} == {"day1", "day2"}


def test_a_folder_called_test_is_held_out_with_a_note_of_how_to_keep_it():
    tone("set/Test/a.wav")
    tone("set/Ana/b.wav")
    assert "datasource.guess.splits=false" in notes(audiotrain.check("set"))
    kept = audiotrain.check("set", overrides=["datasource.guess.splits=false"])
    assert {clip.split for clip in kept.clips} == {"train"}


def test_a_second_table_that_is_not_read_is_named():
    tone("set/a.wav")
    write("set/metadata.csv", "file_name,text\na.wav,one")
    write("set/metadata.jsonl", json.dumps({"file_name": "a.wav", "text": "other"}))
    assert "not read: metadata.jsonl" in notes(corpus_at("set"))


def test_a_script_settles_the_language_or_the_mismatch_is_refused():
    spoken("a", "b", text="我有3本书。")
    assert "the language is taken as zh" in notes(as_speech())
    for override in ("speech.language=en", "datasource.guess.language=false"):
        with pytest.raises(audiotrain.UserError, match=r"Set speech\.language=zh"):
            as_speech(override)


def test_the_end_of_a_lone_recording_is_held_out():
    tone("set/long.wav", seconds=40)
    write("set/metadata.csv", "file_name,start,end,text\n" + "".join(f"long.wav,{n},{n + 1},x\n" for n in range(40)))
    assert [clip.start for clip in audiotrain.check("set").part("valid")] == [38, 39]


def test_a_caption_that_is_too_long_to_read_is_counted():
    spoken("long", text="la " * 600)
    assert "long caption" in {problem.reason for problem in audiotrain.check("set").problems}


def test_generated_audio_is_left_out_and_counted_unless_a_table_lists_it(cli, trained):
    tone("set/song.wav")
    for name in ("sample.wav", "sample.mp3"):
        cli("generate", trained, "--duration", "0.3", "--out", f"set/{name}")
    assert "3 on the disk: 1 used, 2 generated by audiotrain" in cli("check", "set")
    write("set/metadata.csv", "file_name,text\nsong.wav,mine\nsample.wav,generated")
    assert texts(corpus_at("set")) == {"song.wav": "mine", "sample.wav": "generated"}
