"""Measuring and cleaning noise and reverberation, on eSpeak's speech in simulated rooms and on real recordings."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from helpers import ESPEAK_SPEECH, assert_same_weights, corpus_at, family_command, in_room

import audiotrain
from audiotrain.audio import cleaning
from audiotrain.audio.cleaning import clean, fit_echo_filter
from audiotrain.audio.room import band_powers, measure_room, spectra_of
from audiotrain.commands.held_out import evaluation_data
from audiotrain.corpus.clip_table import as_heard
from audiotrain.corpus.rooms import with_room
from audiotrain.utils.cache_store import cache_folder

RATE = 16000


@pytest.fixture(scope="module")
def sentences():
    return {clip.text: clip.read(RATE) for clip in corpus_at(ESPEAK_SPEECH).clips}


@pytest.fixture(scope="module")
def dry(sentences):
    return np.concatenate([np.pad(samples, RATE // 8) for samples in sentences.values()])


def record(folder, sentences, is_in_room=lambda number: True):
    """One recording of all the sentences, and a table of its segments."""
    Path(folder).mkdir()
    parts = [in_room(part, RATE) if is_in_room(number) else part for number, part in enumerate(sentences.values())]
    soundfile.write(f"{folder}/talk.wav", np.concatenate(parts), RATE)
    edges = np.cumsum([0, *map(len, parts)]) / RATE
    with open(f"{folder}/metadata.csv", "w", newline="") as file:
        rows = [("talk.wav", *edges[number : number + 2], text) for number, text in enumerate(sentences)]
        csv.writer(file).writerows([("file_name", "start", "end", "text"), *rows])
    return folder


def distance_db(samples, reference):
    """The RMS difference of the band levels, down to 50 dB below the loudest."""
    one, other = (band_powers(spectra_of(sound, RATE)) for sound in (samples, reference))
    floor = other.max() * 1e-5
    return np.sqrt(np.mean((10 * np.log10((one + floor) / (other + floor))) ** 2))


@pytest.mark.parametrize(("rt60", "snr"), [(0, np.inf), (0, 20), (0.5, np.inf), (0.9, 15)])
def test_noise_and_echo_are_told_apart_in_one_take_at_any_level_and_rate(dry, rt60, snr):
    take = in_room(dry[: 5 * RATE], RATE, rt60, snr=snr)
    room = measure_room(take, RATE)
    assert (room.is_noisy, room.is_reverberant) == (snr < np.inf, rt60 > 0)
    assert snr == np.inf or room.snr == pytest.approx(snr, abs=4)
    assert measure_room(soxr.resample(take, RATE, 44100) / 30, 44100) == pytest.approx(room, abs=1.5)


@pytest.mark.parametrize("samples", [np.zeros(RATE), np.ones(3), np.ones(RATE), np.sin(np.arange(RATE))])
def test_sound_that_is_no_speech_gives_finite_results(samples):
    assert np.isfinite(measure_room(samples, 8000)).all()
    cleaned = clean(samples, 8000, fit_echo_filter([samples], 8000))
    assert len(cleaned) == len(samples) and np.isfinite(cleaned).all()


def test_cleaning_comes_near_the_dry_speech_also_in_pieces(dry, monkeypatch):
    heard = in_room(dry, RATE)
    echo_filter = fit_echo_filter([heard], RATE)
    whole = distance_db(clean(heard, RATE, echo_filter), dry)
    assert whole < distance_db(heard, dry) / 2
    assert whole < distance_db(clean(heard, RATE), dry)
    monkeypatch.setattr(cleaning, "PIECE_SECONDS", 4)
    assert distance_db(clean(heard, RATE, echo_filter), dry) < 1.1 * whole


def test_the_filter_of_another_room_adds_no_echo(dry):
    heard = in_room(dry, RATE, 0, snr=30)
    foreign = fit_echo_filter([in_room(dry, RATE, 1.0, drr=0, snr=np.inf)], RATE)
    assert distance_db(clean(heard, RATE, foreign), dry) < distance_db(clean(heard, RATE), dry) + 0.2


def test_cleaning_keeps_sibilants_above_8_khz_and_removes_the_noise_there(data):
    spoken = corpus_at(data / "layouts/coqui-ljspeech").clips[0].read(22050)
    heard = in_room(spoken, 22050, 0, snr=15)
    dry, noisy, cleaned = (
        np.linalg.norm(spectra_of(sound, 22050)[:, 245:], axis=1) for sound in (spoken, heard, clean(heard, 22050))
    )
    is_sibilant, is_pause = dry > np.percentile(dry, 95), dry < np.percentile(dry, 10)
    assert cleaned[is_sibilant].mean() == pytest.approx(dry[is_sibilant].mean(), rel=0.25)
    assert cleaned[is_pause].mean() < noisy[is_pause].mean() / 5


def test_only_the_clips_from_a_room_are_cleaned_whatever_their_order(sentences):
    corpus = corpus_at(record("mixed", sentences, lambda number: number in (1, 4)))
    before = Path("mixed/talk.wav").read_bytes()
    clips = with_room(corpus, "auto", cache_folder()).clips
    assert [bool(clip.cleaned) for clip in clips] == [False, True, False, False, True]
    for clip, heard, spoken in zip(clips, as_heard(clips), sentences.values(), strict=True):
        assert (heard.path, len(heard.read(RATE))) == (clip.path, len(spoken))
        assert distance_db(heard.read(RATE), spoken) <= 0.6 * distance_db(clip.read(RATE), spoken) + 0.1
    assert Path("mixed/talk.wav").read_bytes() == before

    corpus.clips.reverse()
    again = with_room(corpus, "auto", Path("other_cache")).clips[::-1]
    assert all(np.array_equal(a.read(RATE), b.read(RATE)) for a, b in zip(*map(as_heard, (clips, again)), strict=True))
    assert all(clip.cleaned for clip in with_room(corpus, True, cache_folder()).clips)
    assert not any(clip.cleaned for clip in with_room(corpus, False, cache_folder()).clips)


def test_check_describes_the_room_of_speech_only(sentences, cli, songs):
    printed = cli("check", record("room", sentences), "solver=tts")
    assert "Room      background noise: the speech is about" in printed
    assert "          echo: the speech is about" in printed and "datasource.clean=auto reduces both" in printed
    report = json.loads(cli("check", "room", "solver=tts", "datasource.clean=auto", "--json"))["room"]
    assert report["cleaned"] == report["noisy"] == report["reverberant"] == len(sentences)
    assert "little echo" in cli("check", record("studio", sentences, lambda number: False), "solver=tts")
    assert "Room" not in cli("check", songs)
    assert "would ruin music" in cli("check", songs, "datasource.clean=true", code=2)


@pytest.mark.slow
def test_a_voice_hears_cleaned_audio_and_resumes_exactly_without_its_cache(sentences, cli):
    command = [*family_command("voice", None), f"dset={record('room', sentences)}", "cache.path=cache"]
    command += ["checkpoint.every_steps=2", "datasource.valid_fraction=0.2"]
    assert "training hears cleaned copies" in cli(*command, "run_dir=whole")
    shutil.copytree("whole", "resumed")
    Path("resumed/checkpoints/step_000004.ckpt").unlink()
    shutil.rmtree("cache")
    assert "resuming from step 2" in cli(*command, "run_dir=resumed")
    assert_same_weights("whole", "resumed")
    assert "datasource.clean: auto -> False" in cli(
        *command, "run_dir=whole", "datasource.clean=false", "optim.steps=6", code=2
    )

    voice = audiotrain.load("whole")
    assert measure_room(evaluation_data(voice).held_out[0].read(RATE), RATE).is_noisy
    overrides = [setting for setting in command if not setting.startswith(("solver", "dset"))]
    for setting, is_noisy in (("auto", False), ("false", True)):
        job = audiotrain.build("tts/voice", "room", [*overrides, f"datasource.clean={setting}", "run_dir=new"])
        source = job.datamodule.batches.source
        tokens = np.concatenate([source.tokens(number, 0) for number in range(len(source.clips))], 1)
        sound = job.model.to_audio(torch.from_numpy(tokens.astype(int)))
        assert measure_room(sound, job.model.sample_rate).is_noisy == is_noisy


def test_real_studio_speech_is_untouched_and_real_echo_is_cleaned(data):
    for name, stride, least, most in (("asterisk-en", 1, 0, 0), ("fillets-cs", 50, 0.7, 1)):
        corpus = corpus_at(data / name)
        corpus.clips = corpus.clips[::stride]
        report = with_room(corpus, "auto", cache_folder()).room
        assert least <= report["cleaned"] / report["measured"] <= most
