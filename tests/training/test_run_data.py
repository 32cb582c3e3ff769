"""A run's record of its clips: resuming from it, naming what changed, and training on added recordings."""

import gzip
import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from helpers import ROOT, SMALLEST, assert_same_weights, checkpoint, metrics, tone, train_command

import audiotrain
from audiotrain.checkpoints import clip_lists
from audiotrain.commands.main import main
from audiotrain.corpus import load
from audiotrain.utils.errors import UserError

SECOND_RELEASE = ROOT / "tests/stored/release_10f4733"
ALLOW = "datasource.allow_change=true"
WITHOUT_STEPS = [setting for setting in SMALLEST if not setting.startswith("optim.steps")]


def album(folder="album", names="abcd", seconds=10):
    for name in names:
        tone(f"{folder}/{name}.wav", seconds, rate=4000)
        Path(folder, f"{name}.txt").write_text("a calm tone")
    return folder


def stored_clips(run="run"):
    digest = checkpoint(run)["audiotrain"]["data"]["digest"]
    with gzip.open(f"{run}/clip_lists/{digest[:16]}.jsonl.gz") as lines:
        return list(map(json.loads, lines))[1:]


def held_out(run="run"):
    return {(Path(row["path"]).name, row.get("start", 0)) for row in stored_clips(run) if row["split"] == "valid"}


@pytest.fixture(scope="module")
def trained_elsewhere(tmp_path_factory, shared_cache):
    folder = tmp_path_factory.mktemp("first_home")
    with chdir(folder):
        assert main(train_command(album(), "whole")) == 0
        assert main(train_command("album", "run", "trainer.max_steps=2")) == 0
    return folder.rename(folder.with_name("runs_and_album"))  # So that no test reads the album where it was.


@pytest.fixture
def halfway(trained_elsewhere, own_folder):
    """`album`, a finished run on it in `whole`, and the same run stopped halfway in `run`."""
    shutil.copytree(trained_elsewhere, ".", dirs_exist_ok=True)


@pytest.fixture
def reads(monkeypatch):
    """A function that returns the names of the sources and clip lists that were read since it was last called."""
    names = []

    def counted(function, name_of):
        return lambda first, *rest: names.append(name_of(first)) or function(first, *rest)

    monkeypatch.setattr(load, "read_layout", counted(load.read_layout, os.path.basename))
    monkeypatch.setattr(clip_lists, "_decoded", counted(clip_lists._decoded, lambda _: "clip list"))
    return lambda: [names.pop(0) for _ in list(names)]


@pytest.fixture
def change_the_reader(monkeypatch):
    """As a later release might: it finds one file fewer, and reads other captions."""

    def read_layout(*arguments, original=load.read_layout):
        layout, clips = original(*arguments)
        for clip in clips:
            clip.text = clip.text.upper()
        return layout, clips[1:]

    return lambda: monkeypatch.setattr(load, "read_layout", read_layout)


def test_a_start_reads_the_corpus_once(halfway, train, reads):
    train(dset="album", run="new")
    assert reads() == ["album"]
    train("trainer.max_steps=3", dset="album")
    assert reads() == ["album"]
    album(names="e")
    assert "added: e.wav" in train(ALLOW, "trainer.max_steps=4", dset="album")
    assert reads() == ["album", "clip list"]


def test_a_solver_that_labels_its_data_reads_transcribed_data_once(cli, recordings, reads):
    # Every clip is over the limit, so the start stops once it has decided not to label them.
    assert "too long" in cli("solver=tts/voice", f"dset={recordings}", "datasource.max_duration=0.11", code=2)
    assert reads() == [recordings.name]


def test_evaluation_reads_the_clip_list_and_any_given_audio_once(halfway, reads):
    audiotrain.evaluate("whole", scorer="none")
    assert reads() == ["clip list"]
    audiotrain.evaluate("whole", album("other", "x"), scorer="none")
    assert reads() == ["other", "clip list"]


def test_a_change_to_the_reader_does_not_alter_a_run_even_when_its_data_has_moved(halfway, train, change_the_reader):
    change_the_reader()
    shutil.copytree("album", "moved", copy_function=shutil.copy)
    shutil.rmtree("album")
    printed = train(dset="moved")
    assert "keeps the clips that it has" in printed
    assert "1 file removed or left out: a.wav" in printed
    assert_same_weights("whole", "run")


def test_a_reader_that_refuses_the_folder_does_not_stop_its_run(halfway, train, monkeypatch):
    def refuse(*arguments):
        raise UserError("This folder is ambiguous.")

    monkeypatch.setattr(load, "read_layout", refuse)
    assert "resuming from step 2" in train(dset="album")
    assert "ambiguous" in train(dset="album", run="new", code=2)


def test_an_edit_is_noticed_beside_a_change_to_the_reader(halfway, train, change_the_reader):
    change_the_reader()
    Path("album/b.txt").write_text("a wild tone")
    assert "data has changed" in train(dset="album", code=2)


def test_the_changed_files_are_named(halfway, train):
    album(names="e")
    os.remove("album/a.wav")
    Path("album/b.txt").write_text("a wild tone")
    tone("album/c.wav", 11, rate=4000)
    printed = train(dset="album", code=2)
    for line in ("added: e.wav", "left out: a.wav", "another text: b.wav", "other content: c.wav", ALLOW):
        assert line in printed
    assert "d.wav" not in printed


def test_renamed_files_and_unrelated_files_change_nothing(halfway, train):
    for suffix in (".wav", ".txt"):
        os.rename(f"album/a{suffix}", f"album/z{suffix}")
    Path("album/cover.jpg").write_bytes(b"a picture")
    train(dset="album")
    assert_same_weights("whole", "run")


def test_another_validation_share_is_a_change_of_data(halfway, train):
    assert "another split" in train("datasource.valid_fraction=0.2", dset="album", code=2)


@pytest.mark.slow
def test_adding_recordings_to_a_finished_run_trains_on_them_and_keeps_the_split(train):
    train("optim.steps=20", "valid.every_steps=5", dset=album(names="abcdefghijkl"))
    before = held_out()
    album(names="mnopqrstuvwx")
    Path("album/m.txt").write_text("a banjo")
    command = ("optim.steps=20", "valid.every_steps=5", "dataset.batch_size=4")
    assert "added: m.wav" in train(*command, ALLOW, "trainer.max_steps=25", dset="album")
    shutil.copytree("run", "halfway")
    assert "resuming from step 25" in train(*command, dset="album")

    run = audiotrain.Run("run")
    assert 29 <= run.step <= 31  # Half of the audio is new, so half of the steps are added.
    assert max(rate for step, rate in metrics("run", "lr") if step > 20) == pytest.approx(6e-3)
    assert {clip for clip in held_out() if clip[0] < "m"} == before
    assert not run.load().conditioner.text.tokenizer.unseen("banjo")
    assert "already at step" in train(*command, ALLOW, dset="album")

    train(*command, ALLOW, dset="album", run="halfway")
    assert_same_weights("halfway", "run")


@pytest.mark.slow
def test_a_voice_that_is_given_more_recordings_learns_their_speaker_and_letters(train_voice, recordings):
    shutil.copytree(recordings, "speech")
    train_voice("speech.ctc_weight=1", "optim.optimizer=adamw", dset="speech")
    rows = Path("speech/metadata.csv").read_text().splitlines()
    rows[1:21] = [row.replace("c", "č").replace(",slow", ",third") for row in rows[1:21]]
    Path("speech/metadata.csv").write_text("\n".join(rows).replace("quičk", "quick"), encoding="utf-8")
    train_voice("speech.ctc_weight=1", "optim.optimizer=adamw", ALLOW, dset="speech")
    model = audiotrain.load("run")
    assert model.origin["step"] > 4
    assert "č" in model.tokenizer.symbols
    assert model.generate("ač", speaker="third", seed=0).size


@pytest.mark.slow
def test_the_best_step_and_patience_start_again_on_new_data(train):
    often = ("valid.every_steps=1", "checkpoint.keep_last=1", "optim.patience=2")
    train(*often, "optim.steps=40", dset=album())
    last_old_step = audiotrain.Run("run").step
    old_best = min(loss for _, loss in metrics("run", "valid/ce"))
    album(names="efg")
    # So high a rate makes every new loss worse than the old best.
    wrecking = ("optim.lr=0.9", "optim.adam.weight_decay=1", "optim.ema.use=false")
    train(*often, "optim.steps=400", "trainer.max_steps=44", *wrecking, ALLOW, dset="album")
    new = {step: loss for step, loss in metrics("run", "valid/ce") if step > last_old_step}
    assert min(new.values()) > old_best
    assert len(new) >= 3
    assert audiotrain.load("run").origin["step"] == min(new, key=new.get)


def test_evaluation_uses_the_runs_own_held_out_clips_after_its_folder_has_changed(halfway):
    before = audiotrain.evaluate("run", scorer="none")
    album(names="efghijklmnopqrst")
    assert audiotrain.evaluate("run", scorer="none") == before


def test_other_recordings_are_never_advised_into_a_run(halfway, train):
    printed = train(dset=album("bob", "efgh"), code=2)
    assert "trained on other recordings" in printed
    assert "allow_change" not in printed


@pytest.mark.slow
def test_two_tables_in_one_folder_are_two_runs(cli):
    for name, songs in (("alice", "ab"), ("bob", "cd")):
        album(names=songs, seconds=1)
        Path(f"album/{name}.csv").write_text("file_name,text\n" + "".join(f"{song}.wav,a tone\n" for song in songs))
        cli(*SMALLEST, f"dset=album/{name}.csv")
    assert sorted(os.listdir("runs")) == ["musicgen-mini-alice", "musicgen-mini-bob"]

    os.rename("runs/musicgen-mini-alice", "runs/musicgen-mini-album")  # Where earlier releases put it.
    assert "musicgen-mini-album, resuming" in cli(*SMALLEST, "dset=album/alice.csv", "optim.steps=5")
    assert "musicgen-mini-bob, resuming" in cli(*SMALLEST, "dset=album/bob.csv", "optim.steps=5")


@pytest.mark.slow
def test_two_folders_of_one_name_are_two_runs_and_a_copy_is_the_same_run(cli):
    cli(*SMALLEST, f"dset={album('alice/songs', 'ab', 1)}")
    cli(*SMALLEST, f"dset={album('bob/songs', 'ab', 2)}")
    assert sorted(os.listdir("runs")) == ["musicgen-mini-bob-songs", "musicgen-mini-songs"]
    shutil.copytree("alice", "fast_disk")
    assert "mini-songs, resuming" in cli(*SMALLEST, "dset=fast_disk/songs", "optim.steps=5")
    assert "bob-songs, resuming" in cli(*SMALLEST, "dset=bob/songs", "optim.steps=5")


@pytest.mark.slow
def test_default_steps_and_validations_follow_the_amount_of_audio():
    plans = {}
    for name, seconds in (("little", 5), ("more", 20)):
        config = audiotrain.build(dset=album(name, seconds=seconds), overrides=WITHOUT_STEPS).config
        plans[name] = (config.total_steps, config.valid.every_steps)
    assert plans == {"little": (140, 10), "more": (580, 60)}


@pytest.mark.slow
def test_a_short_run_reaches_its_full_rate(cli, songs):
    settings = [setting for setting in WITHOUT_STEPS if "warmup" not in setting]
    assert "warm-up" not in cli(*settings, f"dset={songs}", "run_dir=run", "optim.steps=8")
    assert max(rate for _, rate in metrics("run", "lr")) == pytest.approx(6e-3)


@pytest.mark.slow
def test_the_best_step_is_saved_between_checkpoints_and_is_the_default_everywhere(train, cli):
    train("optim.steps=40", "optim.lr=0.5", "schedule.cosine.warmup=40", "valid.every_steps=3", "optim.ema.use=false")
    best, _ = min(metrics("run", "valid/ce"), key=lambda row: row[1])
    assert best < 39
    assert audiotrain.load("run").origin["step"] == best
    assert audiotrain.load("run", checkpoint="last").origin["step"] == 40
    assert f"using step {best}," in cli("generate", "run", "--text", "a tune", "--out", "a.wav")
    cli("export", "run", "exported")
    assert audiotrain.load("exported").origin["step"] == best
    assert audiotrain.evaluate("run", scorer="none")["step"] == best
    assert f"of step {best})" in train("init_from=run", run="tuned")


class TestRunsOfTheSecondRelease:
    commands = json.loads((SECOND_RELEASE / "runs.json").read_text())

    @pytest.fixture(autouse=True)
    def users_folder(self, own_folder):
        shutil.copytree(SECOND_RELEASE, ".", dirs_exist_ok=True)

    @pytest.mark.parametrize("name", ["four", pytest.param("uneven", marks=pytest.mark.slow)])
    def test_they_keep_their_split_and_end_where_that_release_did(self, cli, name):
        assert "changed data" not in cli(*self.commands[name], "trainer.max_steps=4")
        assert stored_clips(name)
        assert "changed data" not in cli(*self.commands[name])
        expected = torch.load("expected.pt", weights_only=True)[name]
        torch.testing.assert_close(checkpoint(name, 6)["ema"], expected, atol=2e-4, rtol=0)

    def test_an_added_file_is_named(self, cli):
        tone("four_songs/new.wav")
        assert "new.wav" in cli(*self.commands["four"], code=2)

    def test_they_resume_on_untouched_files_that_are_read_otherwise_today(self, cli, change_the_reader):
        path = Path("four/checkpoints/step_000003.ckpt")
        saved = torch.load(path, weights_only=True)
        saved["audiotrain"]["folder"] = os.getcwd()  # As if it had been trained here.
        torch.save(saved, path)
        change_the_reader()
        printed = cli(*self.commands["four"])
        assert "resuming from step 3" in printed
        assert "may have moved between training and validation" in printed


@pytest.mark.slow
def test_added_recordings_are_learnt_from_the_best_weights_whose_checkpoint_is_kept(train, songs):
    shutil.copytree(songs, "songs")
    overfits = ("optim.steps=80", "optim.lr=5e-2", "valid.every_steps=5", "checkpoint.keep_last=1")
    train(*overfits, dset="songs")
    best = audiotrain.load("run").origin["step"]
    assert best < 80
    album("songs")
    still = ("optim.lr=1e-9", "trainer.max_steps=82", "checkpoint.every_steps=1", "optim.steps=4")
    assert f"those of step {best}" in train(*overfits, *still, ALLOW, dset="songs")
    name = "lm.transformer.blocks.0.up.weight"
    before, after = checkpoint("run", best), checkpoint("run", 82)
    torch.testing.assert_close(after["state_dict"][f"model.{name}"], before["state_dict"][f"model.{name}"])
    torch.testing.assert_close(after["ema"][name], before["ema"][name], atol=0.05, rtol=0)


def test_a_renamed_file_is_not_reported_as_added(halfway, train):
    for suffix in ("wav", "txt"):
        Path(f"album/a.{suffix}").rename(f"album/z.{suffix}")
    album(names="e")
    printed = train(dset="album", code=2)
    assert "1 file added: e.wav" in printed
    assert "removed" not in printed


def test_evaluating_on_the_runs_data_in_a_new_place_uses_the_runs_split(halfway):
    before = audiotrain.evaluate("run", scorer="none")
    Path("album").rename("moved")
    assert audiotrain.evaluate("run", "moved", scorer="none")["real"] == before["real"]


@pytest.mark.slow
def test_one_shared_song_does_not_put_two_albums_into_one_run(cli):
    album("alice/tracks", "ab")
    album("bob/tracks", "cd")
    shutil.copy("alice/tracks/a.wav", "bob/tracks")
    for owner in ("alice", "bob"):
        cli(*SMALLEST, f"dset={owner}/tracks")
    assert sorted(os.listdir("runs")) == ["musicgen-mini-bob-tracks", "musicgen-mini-tracks"]


@pytest.mark.slow
def test_a_run_folder_that_is_named_by_the_overrides_has_only_the_typed_ones(cli):
    Path("mine").mkdir()
    excluded = ",".join(setting.partition("=")[0] for setting in SMALLEST)
    naming = [f"hydra.job.config.override_dirname.exclude_keys=[{excluded}]"]
    cli(*SMALLEST, f"dset={album()}", *naming, "hydra.run.dir=mine/${hydra.job.override_dirname}")
    assert os.listdir("mine") == ["dset=album"]
    assert list(Path("mine/dset=album/checkpoints").iterdir())


@pytest.mark.slow
def test_a_base_may_be_written_another_way_on_resuming(cli, songs, trained):
    tune = ["solver=musicgen/mini", f"dset={songs}", "dataset.segment_duration=1", "generate.every_steps=0"]
    cli(*tune, f"init_from={trained}", "optim.steps=1")
    assert "resuming" in cli(*tune, f"init_from={os.path.relpath(trained)}", "optim.steps=2")
