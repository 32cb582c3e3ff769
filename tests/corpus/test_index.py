import os
import pickle
import time
from pathlib import Path

import pytest
from helpers import assert_same_weights, checkpoint, make_songs, make_speech, small, speech_command, tone, write_tar
from helpers import wav_bytes as wav

import audiotrain
from audiotrain.corpus import clip_table, load
from audiotrain.corpus.clip import Problem
from audiotrain.corpus.clip_table import ClipTable
from audiotrain.corpus.splits import hold_out_validation
from audiotrain.utils.cache_store import Store, cache_folder


@pytest.fixture(autouse=True)
def every_corpus_is_large(monkeypatch, tmp_path):
    monkeypatch.setattr(clip_table, "MIN_CLIPS_TO_INDEX", 1)
    monkeypatch.setenv("AUDIOTRAIN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def table():
    for name in ("a", "b"):
        tone(f"data/audio/{name}.wav", 2)
    tone("elsewhere/c.wav")
    rows = "audio/a.wav,One\naudio/b.wav,Two\n../elsewhere/c.wav,Three\nlater/d.wav,Four\n"
    Path("data/metadata.csv").write_text("file_name,text\n" + rows)
    return "data"


def settle():
    time.sleep(2 * clip_table.TICK / clip_table.SECOND)


def read(source, indexed=True):
    settle()
    return load.load_corpus({"train": [source]}, cache_folder(), indexed=indexed)


def contents(corpus):
    return corpus.layout, list(corpus.clips), list(corpus.problems), corpus.notes, dict(corpus.unread)


def overwrite_keeping_times(path):
    before = os.stat(path)
    Path(path).write_bytes(tone("other/x.wav", 2).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_second_start_maps_the_same_corpus_and_reads_no_table(table, monkeypatch):
    tone("data/unlisted.wav")
    plain = contents(read(table, indexed=False))
    read(table)
    Path("data/train.log").write_text("A log is no change.")
    monkeypatch.setattr(load, "read_layout", None)
    mapped = read(table)
    assert isinstance(mapped.clips, ClipTable)
    assert contents(mapped) == plain
    assert list(pickle.loads(pickle.dumps(mapped.part("train")))) == plain[1]


@pytest.mark.parametrize(("songs", "seconds"), [(30, 0.2), (2, 9)], ids=["whole clips", "divided clips"])
def test_every_validation_split_comes_from_one_index_and_equals_the_plain_one(songs, seconds):
    for number in range(songs):
        tone(f"songs/{number}.wav", seconds)
    settle()
    plain, first_start, later_start = (
        load.load_corpus({"train": ["songs"]}, cache_folder(), valid_fraction=0, indexed=indexed)
        for indexed in (False, True, True)
    )
    for fraction in (0.1, 0.3):
        expected = hold_out_validation(plain, fraction, may_divide=True)
        for mapped in (first_start, later_start):
            split = hold_out_validation(mapped, fraction, may_divide=True)
            assert contents(split) == contents(expected)
            assert list(pickle.loads(pickle.dumps(split.part("valid")))) == expected.part("valid") != []
            assert not mapped.part("valid")
    assert len(list(cache_folder().glob("index/*"))) == 1


def test_problems_can_be_added_to_a_mapped_corpus(table):
    corpus = read(table)
    extra = Problem("a.wav", "long caption", "600 words", dropped=False)
    assert list(corpus.with_problems([extra]).problems) == [*corpus.problems, extra]


CHANGES = {
    "a caption": lambda: Path("data/metadata.csv").write_text(
        Path("data/metadata.csv").read_text().replace("Tw", "Tx")
    ),
    "audio, with its old size and time": lambda: overwrite_keeping_times("data/audio/a.wav"),
    "audio outside the folder": lambda: tone("elsewhere/c.wav", 3),
    "a file removed": lambda: Path("data/audio/b.wav").unlink(),
    "a missing file found": lambda: tone("data/later/d.wav"),
    "a file added": lambda: tone("data/audio/new.wav"),
}


@pytest.mark.parametrize("source", ["data", "data/metadata.csv"])
@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_noticed(table, change, source):
    before = contents(read(source))
    CHANGES[change]()
    assert before != contents(read(source)) == contents(read(source, indexed=False))


def test_a_new_sidecar_and_a_changed_shard_are_noticed():
    tone("songs/a.wav")
    write_tar("shards/0.tar", {"a.wav": wav(0)})
    assert [read(source).clips[0].text for source in ("songs", "shards")] == ["", ""]
    Path("songs/a.txt").write_text("New")
    write_tar("shards/0.tar", {"a.wav": wav(0), "a.txt": b"New"})
    assert [read(source).clips[0].text for source in ("songs", "shards")] == ["New", "New"]
    assert len(read("shards").clips[0].read(8000)) == 8000


def test_what_changes_while_it_is_read_gets_no_index(table, monkeypatch):
    def edit(clips):
        CHANGES["a caption"]()
        return []

    with monkeypatch.context() as patched:
        patched.setattr(load, "settle_given_splits", edit)
        read(table)
    assert read(table).clips[1].text == "Txo"


def test_a_damaged_index_is_made_again_and_an_old_one_takes_no_room(table):
    sound = contents(read(table))
    files = sorted(cache_folder().glob("index/*/*.data"))
    files[0].write_bytes(files[0].read_bytes().replace(b"One", b"Uno"))
    assert contents(read(table)) == sound
    assert len(list(cache_folder().glob("index/*/*.data"))) == len(files)


@pytest.mark.parametrize("task", ["music", pytest.param("speech", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_training_from_the_index_is_exact_and_makes_no_pass_over_the_clips(task, monkeypatch):
    def arguments(run):
        if task == "speech":
            return {"overrides": speech_command("data", run, "optim.steps=2", "dataset.batch_size=2")}
        return small("data", run, optim__steps=2, dataset__batch_size=2)

    (make_speech if task == "speech" else make_songs)(Path("data"), count=40)
    with monkeypatch.context() as patched:
        patched.setattr(clip_table, "MIN_CLIPS_TO_INDEX", 1000)
        audiotrain.train(**arguments("plain"))
    audiotrain.train(**arguments("first"))

    passes = []
    iterate = ClipTable.__iter__
    monkeypatch.setattr(ClipTable, "__iter__", lambda self: passes.append(len(self)) or iterate(self))
    locate = Store.locate
    monkeypatch.setattr(Store, "locate", lambda own, keys: passes.append(own.folder.parent.name) or locate(own, keys))
    audiotrain.train(**arguments("second"))
    assert "tokens" not in passes
    assert not [one for one in passes if isinstance(one, int) and one > 20]
    assert_same_weights("plain", "second")
    assert checkpoint("plain")["audiotrain"]["data"] == checkpoint("second")["audiotrain"]["data"]


@pytest.mark.slow
def test_ranks_and_workers_train_from_one_index(train):
    make_songs(Path("data"))
    rows = [f"{path.name},{n / 1000},{0.5 + n / 1000},Tune" for n in range(630) for path in Path("data").glob("*.wav")]
    Path("data/metadata.csv").write_text("\n".join(["file_name,start,end,text", *rows]))
    assert len(rows) > 5000  # The ranks' own threshold is not lowered.
    train(
        "optim.steps=2",
        "cache.use=false",
        "valid.every_steps=0",
        "trainer.devices=2",
        "dataset.num_workers=1",
        dset="data",
    )
    assert len(list(cache_folder().glob("index/*"))) == 1


def test_where_no_index_can_be_written_the_corpus_is_read_with_a_note(table, capsys):
    cache_folder().mkdir(parents=True)
    (cache_folder() / "index").write_text("in the way")
    assert contents(read(table)) == contents(read(table, indexed=False))
    assert "the cache cannot be written to" in capsys.readouterr().err
