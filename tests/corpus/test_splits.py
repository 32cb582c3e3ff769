"""Which audio is held out for validation."""

import itertools
from pathlib import Path
from random import Random

import pytest
from helpers import metrics, tone

import audiotrain
from audiotrain.commands.check import prepare
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus
from audiotrain.corpus.splits import hold_out_validation


def valid_share(corpus):
    return sum(clip.duration for clip in corpus.part("valid")) / sum(clip.duration for clip in corpus.clips)


def write_album(folder, lengths):
    for number, seconds in enumerate(lengths):
        tone(f"{folder}/{number}.wav", seconds, rate=4000)
    return folder


def random_corpus(lengths, seed, characters_a_second=0):
    """Audited clips of these lengths. The seed sets their digests, by which recordings are chosen."""
    random = Random(seed)
    clips = [
        Clip(f"{number}.wav", "x" * characters_a_second * seconds, split="train", duration=seconds)
        for number, seconds in enumerate(lengths)
    ]
    for clip in clips:
        clip.recording = random.randbytes(16)
    return Corpus("folder", clips, [])


@pytest.mark.parametrize("lengths", [[300, 3, 3, 3, 3], [200, 20, 20, 20, 20], [20] * 5, [60, 50, *[4] * 20]], ids=str)
def test_validation_is_a_small_share_of_the_duration_whatever_the_content(lengths):
    for seed in range(100):
        unsplit = random_corpus(lengths, seed)
        assert 0.025 <= valid_share(hold_out_validation(unsplit, 0.05, may_divide=True)) <= 0.1
        assert unsplit == random_corpus(lengths, seed)


def test_short_clips_beside_a_long_transcribed_recording_are_the_ones_held_out():
    for seed in range(100):
        corpus = hold_out_validation(random_corpus([100, 2, 2, 2, 2], seed, characters_a_second=8), 0.05)
        assert len(corpus.clips) == 5
        assert 0 < valid_share(corpus) < 0.1


@pytest.mark.parametrize("songs", [1, 2, 4])
def test_a_stretch_of_each_of_a_few_songs_is_held_out_and_no_audio_is_lost_or_shared(songs):
    corpus = audiotrain.check(write_album("album", [30] * songs))
    assert len({clip.path for clip in corpus.part("valid")}) == songs
    assert valid_share(corpus) == pytest.approx(0.05)
    for _, parts in itertools.groupby(corpus.clips, lambda clip: clip.path):
        edges = [(clip.start, clip.start + clip.duration) for clip in parts]
        assert [start for start, _ in edges] == pytest.approx([0, *(end for _, end in edges[:-1])])
        assert edges[-1][1] == pytest.approx(30)


def test_two_copies_of_a_song_have_the_same_stretch_held_out():
    write_album("album", [30, 30])
    Path("album/copy.wav").write_bytes(Path("album/0.wav").read_bytes())
    held_out = {Path(clip.path).name: (clip.start, clip.end) for clip in audiotrain.check("album").part("valid")}
    assert held_out["copy.wav"] == held_out["0.wav"]


def test_a_transcribed_clip_is_never_divided_and_prepare_divides_none():
    write_album("album", [30, 30])
    manifests = prepare("album", "out")
    assert [clip.duration for clips in manifests.values() for clip in clips] == [30, 30]
    for number in range(2):
        Path(f"album/{number}.txt").write_text("The mill stood by the river. " * 15)
    assert len(audiotrain.check("album").clips) == 2


@pytest.mark.slow
def test_four_songs_are_validated_and_evaluated(train, cli):
    train(dset=write_album("album", [30] * 4))
    assert metrics("run", "valid/ce")
    assert "validation" in cli("evaluate", "run", "--scorer", "none")
