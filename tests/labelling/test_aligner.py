from dataclasses import replace

import numpy as np
import pytest
import soundfile
from helpers import corpus_at

from audiotrain.labelling.aligner import BEAM, best_path
from audiotrain.labelling.alignments import align_corpus
from audiotrain.text.transcripts import to_symbols
from audiotrain.utils.cache_store import cache_folder

PITCHES = {"a": 300, "b": 700, "c": 1500, " ": 0}


def test_a_chain_far_longer_than_the_beam_is_followed_exactly():
    rng = np.random.default_rng(0)
    classes = np.arange(3 * BEAM) % 5
    true_path = np.repeat(np.arange(len(classes)), rng.integers(1, 4, len(classes)))
    scores = np.eye(5, dtype=np.float32)[classes[true_path]]
    path = best_path(scores, classes, np.zeros(len(classes)), np.zeros(len(classes), bool))
    assert np.array_equal(path, true_path)
    assert not len(best_path(scores[:100], classes, np.zeros(len(classes)), np.zeros(len(classes), bool)))


def test_known_boundaries_and_pauses_are_found_and_silence_at_the_ends_is_left_out(tmp_path):
    rng = np.random.default_rng(0)
    truth = {}
    for number in range(20):
        words = ["".join(rng.permutation(list("abc"))) for _ in range(2)]
        letters = f" {words[0]} {words[1]} "
        seconds = rng.integers(8, 20, len(letters)) / 100 + [0.3 * (letter == " ") for letter in letters]
        pitches = np.repeat([PITCHES[letter] for letter in letters], np.round(16000 * seconds).astype(int))
        samples = 0.3 * np.sin(np.cumsum(pitches) * 2 * np.pi / 16000) * (pitches > 0)
        soundfile.write(f"{number}.wav", samples + rng.normal(0, 1e-3, len(samples)), 16000)
        truth[str(tmp_path / f"{number}.wav")] = (letters.strip(), np.cumsum(seconds))
    clips = corpus_at(tmp_path).clips
    alignments = align_corpus(clips, [truth[clip.path][0] for clip in clips], cache_folder("cache"))
    for clip, alignment in zip(clips, alignments, strict=True):
        ends = truth[clip.path][1]
        assert not alignment.misfit
        assert alignment.phones[4].symbol == ","
        assert np.abs(alignment.edges[1:-1] - ends[:-1]).max() < 0.06
        assert ends[0] - 0.12 < alignment.edges[0] < alignment.edges[-1] < ends[-2] + 0.18


def test_swapped_transcripts_of_real_speech_are_found_and_good_ones_kept(data):
    clips = [clip for clip in corpus_at(data / "asterisk-en").clips if 1.5 < clip.duration < 3.5]
    swapped = list(range(3, len(clips), 10))
    texts = [clip.text for clip in clips]
    for index, other in zip(swapped, np.roll(swapped, 5), strict=True):
        texts[index] = clips[other].text
    scripts = to_symbols(texts, "en", True)
    is_misfit = np.array([bool(found.misfit) for found in align_corpus(clips, scripts, cache_folder())])
    assert is_misfit[swapped].mean() >= 0.9
    assert np.delete(is_misfit, swapped).mean() < 0.02

    moved = [replace(clip, path="gone") for clip in reversed(clips)]  # The cache knows them by content.
    assert [bool(found.misfit) for found in align_corpus(moved, scripts[::-1], cache_folder())] == list(is_misfit[::-1])


@pytest.mark.slow
def test_a_speaker_who_is_unlike_the_main_one_is_aligned_and_judged_on_their_own_terms(tmp_path):
    rng = np.random.default_rng(0)
    voices = {"main": ({"a": 300, "b": 700, "c": 1500}, 1e-3), "guest": ({"a": 2500, "b": 400, "c": 4000}, 3e-2)}
    rows, ends = ["file_name,text,speaker"], []
    for number, speaker in enumerate(["guest"] * 16 + ["main"] * 80):
        pitches, noise = voices[speaker]
        word = "".join("abc"[place % 3] for place in np.cumsum(rng.integers(1, 3, 10)))
        seconds = [0.2, *rng.integers(8, 20, len(word)) / 100, 0.2]
        hertz = np.repeat([0, *map(pitches.get, word), 0], np.round(16000 * np.array(seconds)).astype(int))
        samples = (0.3 * np.sin(np.cumsum(hertz) * 2 * np.pi / 16000) + rng.normal(0, noise, len(hertz))) * (hertz > 0)
        soundfile.write(f"{number:02}.wav", samples + rng.normal(0, 1e-3, len(samples)), 16000)
        rows.append(f"{number:02}.wav,{'aba' if number == 5 else word},{speaker}")
        ends.append(np.cumsum(seconds)[:-1])
    (tmp_path / "metadata.csv").write_text("\n".join(rows))
    clips = corpus_at(tmp_path).clips
    scripts = [clip.text for clip in clips]

    alignments = align_corpus(clips, scripts, cache_folder())
    assert [index for index, alignment in enumerate(alignments) if alignment.misfit] == [5]
    assert max(np.abs(alignments[index].edges[1:-1] - ends[index]).max() for index in range(5)) < 0.06
    pooled = align_corpus(clips, scripts, cache_folder(), by_speaker=False)  # As old runs found their clips.
    assert all(alignment.misfit for alignment in pooled[:16])
