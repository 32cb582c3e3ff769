import json
import shutil

import numpy as np
import pytest
import torch
from drums import RATE, band, distances, make_album, steady
from helpers import small, train_command

import audiotrain
from audiotrain import audio
from audiotrain.commands.main import main
from audiotrain.data import beats as beat_cache
from audiotrain.data.augment import Augmentation, Shift
from audiotrain.data.windows import Variant
from audiotrain.metrics import musical
from audiotrain.models.beat_grid import beats_of_samples
from audiotrain.models.loops import Loop, crossfade
from audiotrain.nn.conditioners import Prompt
from audiotrain.utils import console
from audiotrain.utils.errors import UserError


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    return make_album(tmp_path_factory.mktemp("data") / "album")


@pytest.fixture(scope="module")
def drummer_run(album, tmp_path_factory, shared_cache):
    run = tmp_path_factory.mktemp("drummer") / "run"
    settings = ("optim.steps=150", "optim.lr=1e-2", "dataset.segment_duration=2", "datasource.valid_fraction=0")
    assert (
        main(train_command(album, run, *settings, "conditioners.melody.use=true", "conditioners.melody.dropout=0.7"))
        == 0
    )
    return run


@pytest.fixture(scope="module")
def drummer(drummer_run):
    return audiotrain.load(drummer_run)


def grid_of(model, text="", **options):
    return model.take(text, **options).pop_chunk().prompt.features.get("beat")


# Training


@pytest.mark.slow
def test_check_says_how_much_has_a_beat_and_training_does_not_track_it_again(cli, train, album, monkeypatch):
    shutil.copytree(album, "mixed")
    audio.write("mixed/pad.wav", np.random.default_rng(0).normal(0, 0.1, 8 * RATE).astype(np.float32), RATE)
    check = ("check", "mixed", "datasource.valid_fraction=0")
    assert "has a clear beat, mostly at 90 to 135 bpm; the rest trains without" in cli(*check)
    assert json.loads(cli(*check, "--json"))["beat"]["share"] == pytest.approx(0.8, abs=0.05)

    monkeypatch.setattr(beat_cache, "track_beats", None)
    for run, cached in (("a", "true"), ("b", "false")):
        printed = train("datasource.valid_fraction=0", f"cache.use={cached}", dset="mixed", run=run)
        assert "has a clear beat" in printed
        assert "--bars 4" in printed
        assert "bpm" in audiotrain.load(run).option_names()


def test_a_model_that_heard_no_beat_has_no_grid_and_says_so(train, album):
    train("conditioners.beat.use=false", dset=album)
    model = audiotrain.load("run")
    assert grid_of(model, "drums, 120 bpm") is None
    with pytest.raises(UserError, match="need a model with a beat grid"):
        model.generate(bpm=120)
    assert model.generate(loop=True, duration=0.5).shape == (RATE // 2,)


@pytest.mark.parametrize("speed", [0.9, 1.0, 1.1])
def test_the_grid_follows_the_speed_and_the_shift_of_an_augmented_clip(drummer, album, speed):
    clip = next(clip for clip in audiotrain.check(album, overrides=["datasource.valid_fraction=0"]).clips)
    reader = drummer.feature_readers()["beat"]
    variant, augmentation = Variant(clip, speed, seed=3), Augmentation(transforms=[Shift(seconds=0.2)])
    assert augmentation.delay(variant.seed) > 0.04
    window = reader.framing.read(variant, 0, reader.framing.frames(variant))
    heard = beats_of_samples(reader.framing.augmented([window], augmentation, torch.device("cpu"))[0].numpy(), RATE)

    places, _, tempos = reader.read_crop(variant, augmentation, 50, 200).T
    frames = np.flatnonzero(np.diff(places % 1) < 0) + 1
    beats = (50 + frames) / 50 - places[frames] % 1 * 60 / tempos[frames]
    assert distances(heard["time"], beats).max() < 0.012
    assert np.median(tempos) == pytest.approx(np.median(60 / heard["period"]), rel=0.01)


@pytest.mark.parametrize("base", ["musicgen_folder", pytest.param("melody_folder", marks=pytest.mark.slow)])
def test_on_a_pretrained_musicgen_it_starts_at_zero_trains_with_lora_and_stays_behind_in_an_export(
    request, album, cli, base
):
    folder = request.getfixturevalue(base)
    overrides = ["solver=musicgen", f"dset={album}", f"init_from={folder}", "lora.rank=2", "run_dir=run"]
    overrides += ["dataset.segment_duration=0.5", "dataset.batch_size=2", "optim.steps=3", "optim.lr=1e-2"]
    overrides += ["generate.every_steps=0", "schedule.cosine.warmup=1", "datasource.valid_fraction=0"]

    @torch.no_grad()
    def logits(model, **features):
        tokens = torch.arange(40).view(1, 4, 10)
        return model.eval().lm(tokens, model.context([Prompt("drums", features=features)]))

    with console.muted():
        new = audiotrain.build(overrides=overrides).solver.language_model
    grid = grid_of(new, bpm=120)
    assert torch.equal(logits(new, beat=grid), logits(audiotrain.load(folder)))

    cli(*overrides)
    tuned = audiotrain.load("run")
    assert not torch.allclose(logits(tuned, beat=grid), logits(tuned), atol=1e-5)
    exported = audiotrain.export("run", "out", format="transformers")
    assert "beat grid" in exported.left_behind[0]
    assert "beat grid" in (exported / "README.md").read_text()
    torch.testing.assert_close(logits(audiotrain.load(exported)), logits(tuned))
    adapter = audiotrain.export("run", "adapter", adapter=True)
    torch.testing.assert_close(logits(audiotrain.load(adapter), beat=grid), logits(tuned, beat=grid))


def test_music_with_no_beat_is_not_taken_for_music_whose_grid_is_left_out(drummer):
    no_beat = drummer.context([Prompt("drums", features={"beat": np.zeros((10, 3), np.float32)})])
    assert no_beat.bias[0, :10].abs().sum(1).all()
    assert not drummer.context([Prompt("drums")]).bias.any()


def test_a_fine_tune_keeps_the_grid_of_its_base(drummer_run, album):
    with pytest.raises(UserError, match="has a beat grid"):
        audiotrain.build(**small(album, init_from=drummer_run, conditioners__beat__use="false"))


# Generating


@pytest.mark.parametrize("bpm", [84, 128])
def test_it_keeps_a_tempo_that_it_never_heard_past_its_window(drummer, bpm):
    samples = drummer.generate(f"drums, {bpm} bpm", duration=7, seed=0)
    assert musical.is_on_the_beat(samples, RATE, steady(bpm, 7))
    assert not musical.is_on_the_beat(samples, RATE, steady(bpm, 7, start=30 / bpm))
    assert not musical.is_on_the_beat(samples, RATE, steady(bpm * 1.15, 7))


@pytest.mark.parametrize(
    ("text", "options", "quarters", "bpm"),
    [
        ("", {"bpm": 247, "bars": 2}, 8, 247),
        ("drums, 100 bpm", {"bpm": 203.5, "bars": 1, "meter": 3}, 3, 203.5),
        ("drums in 7/8, 230 bpm", {"bars": 1}, 3.5, 230),
        ("", {"bars": 1, "meter": "2/4"}, 2, 120),
        ("", {"bpm": 290, "bars": 1, "loop": True}, 4, 290),
        ("", {"bpm": 290, "chords": "Am F"}, 8, 290),
    ],
)
def test_bars_are_exact_to_the_sample_and_start_on_a_downbeat(drummer, text, options, quarters, bpm):
    samples = drummer.generate(text, seed=0, **options)
    assert len(samples) == round(quarters * 60 / bpm * RATE)
    assert sum(len(chunk.samples) for chunk in drummer.stream(text, seed=0, **options)) == len(samples)
    assert grid_of(drummer, text, **options)[0, [0, 2]] == pytest.approx([0, bpm])
    assert drummer.take(text, **options).tags.bpm == bpm


def test_each_text_of_a_list_has_its_own_tempo_and_a_tempo_is_no_unknown_word(drummer):
    with console.collect_warnings() as warnings:
        clips = drummer.generate(["drums, 240 bpm", "drums 300bpm"], bars=1, seed=0)
    assert [len(clip) for clip in clips] == [RATE, 0.8 * RATE]
    assert not warnings
    assert grid_of(drummer, "drums") is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bpm": 0}, "from 30 to 300"),
        ({"bpm": float("nan")}, "from 30 to 300"),
        ({"bpm": "fast"}, "from 30 to 300"),
        ({"bars": 0}, "1 or more"),
        ({"bars": 1.5}, "whole number"),
        ({"bars": 10**6}, "over the limit"),
        ({"bars": 2, "duration": 3}, "only one"),
        ({"bars": 1000, "loop": True}, "at most 600 s"),
        ({"loop": "no"}, "True or False"),
        ({"chords": "C", "conditions": {"melody": np.eye(12)}}, "only one"),
    ],
)
def test_impossible_timing_is_refused(drummer, options, message):
    with pytest.raises(UserError, match=message):
        drummer.take("", **options)


def test_a_loop_of_a_given_duration_gets_whole_bars(drummer):
    with console.collect_warnings() as warnings:
        assert drummer.take("", bpm=120, duration=4.5, loop=True).tags.bars == 2
    assert "lasts 4.00 s" in warnings[0]
    assert drummer.take("", bpm=300, meter=3, loop=True).tags.bars == 4  # The window holds 3.3 bars.


@pytest.mark.parametrize(("bpm", "seconds"), [(97, 6.1), (131.5, 40.37)])
def test_a_continuation_keeps_the_beat_of_its_recording(drummer, bpm, seconds):
    audio.write("prompt.flac", band(steady(bpm, seconds), seconds, rate=44100), 44100)
    place, _, tempo = grid_of(drummer, "drums, 120 bpm", prompt_audio="prompt.flac")[0]
    assert tempo == pytest.approx(bpm, abs=0.2)
    assert place == pytest.approx(seconds * bpm / 60 % 4, abs=0.04)
    samples = drummer.generate(prompt_audio="prompt.flac", duration=5, seed=0)
    assert musical.is_on_the_beat(samples, RATE, steady(bpm, 5, -seconds % (60 / bpm)))


def test_a_continuation_of_whole_tagged_bars_takes_their_tempo_and_meter(cli, drummer_run, drummer):
    cli("generate", drummer_run, "--bpm", 233, "--meter", "6/8", "--bars", 1, "--loop", "--out", "loop.wav")
    assert drummer.take("", prompt_audio="loop.wav", bars=2).tags == (233, (6, 8), 2, False)


def test_the_text_settles_a_prompts_doubtful_tempo_and_a_start_inside_a_bar_is_noted(drummer):
    audio.write("fast.wav", band(steady(174, 6), 6), RATE)
    with console.collect_warnings() as warnings:
        fast, slow = drummer.take_all(["174 bpm", "87 bpm"], prompt_audio="fast.wav", bars=1)
    assert (fast.tags.bpm, slow.tags.bpm, fast.tags.bars) == (174, 87, None)
    assert "starts at beat 2.4" in warnings[0]
    assert fast.batch_key != slow.batch_key


def test_a_prompt_with_no_beat_is_noted_if_a_tempo_is_needed(drummer):
    audio.write("noise.wav", np.random.default_rng(0).normal(0, 0.1, 4 * RATE).astype(np.float32), RATE)
    with console.collect_warnings() as warnings:
        assert drummer.take("", prompt_audio="noise.wav").tags is None
        assert not warnings
        assert drummer.take("", prompt_audio="noise.wav", bars=1).tags.bpm == 120
    assert "does not end with a clear beat" in warnings[0]


def test_chords_become_a_melody_of_their_notes_bar_by_bar(drummer):
    melody = drummer.take("", bpm=100, bars=3, chords="Am G7").pop_chunk().prompt.features["melody"].argmax(1)
    bars = (np.arange(len(melody)) * 0.128 // 2.4).astype(int)
    assert [set(melody[bars == bar]) for bar in range(3)] == [{9, 0, 4}, {7, 11, 2, 5}, {9, 0, 4}]


def test_a_loop_has_no_click_and_no_gap_where_a_plain_cut_clicks():
    loop = Loop(length=10_040, bar=5020, starts=1)
    tone = np.sin(np.arange(loop.samples_needed) * 2 * np.pi / 160).astype(np.float32)
    largest_step = np.abs(np.diff(tone)).max()
    assert np.abs(np.diff(np.tile(tone[: loop.length], 2))).max() > 10 * largest_step
    twice = np.tile(loop.cut(tone, 0), 2)
    assert np.abs(np.diff(twice)).max() < 1.1 * largest_step
    assert np.abs(twice[:20_000].reshape(-1, 160)).max(1).min() > 0.9


def test_a_loop_starts_at_the_bar_line_where_the_music_comes_round():
    """Bars of the notes 1, 2, 3, 3, 3 and 4. Only a loop of the second 3 has the same note on both sides."""
    hertz = np.repeat([200, 400, 800, 800, 1600, 3200], 8000)
    samples = np.sin(2 * np.pi * hertz.cumsum() / RATE).astype(np.float32)
    assert Loop(8000, 8000, starts=4).best_start(samples, RATE) == 16000


def test_a_crossfade_keeps_the_level_of_like_and_unlike_sounds():
    first, second = np.random.default_rng(0).standard_normal((2, 2, 40_000)).astype(np.float32)
    for other in (first, second):
        assert crossfade(first, other)[:, 15_000:25_000].std() == pytest.approx(1, abs=0.03)


def test_evaluate_says_how_many_clips_are_on_the_beat(drummer_run, album):
    results = audiotrain.evaluate(drummer_run, album, scorer="none", limit=6)
    assert results["real"]["beat"] > 0.6
    assert results["model"]["pulse"] > 0.3
    assert "on the given beat" in str(results)


def test_a_second_span_to_inpaint_is_refused_and_not_dropped(capfd):
    with pytest.raises(SystemExit):
        main(["generate", "run", "--input", "a.wav", "--inpaint", "1-2", "--inpaint", "3-4", "--out", "b.wav"])
    assert "only once" in capfd.readouterr().err
