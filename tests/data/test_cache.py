import os
import pickle
import shutil
import sys
import threading
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import soundfile
import torch
from helpers import corpus_at, finish, launch, tone, train_command

import audiotrain
from audiotrain import audio
from audiotrain.codec.pretrained import Encodec
from audiotrain.codec.spectral import Spectral
from audiotrain.commands.main import main
from audiotrain.corpus import demo
from audiotrain.data import cache
from audiotrain.data.augment import Augmentation, Gain, Shift
from audiotrain.data.fitting import fit_codec
from audiotrain.utils.cache_store import RECORD, Store, key_of, locked
from audiotrain.utils.errors import UserError

CLEAN = Augmentation()


@pytest.fixture
def spectral(songs, tmp_path):
    codec = Spectral(codebook_size=32)
    fit_codec(codec, corpus_at(songs).clips, tmp_path / "fitted")
    return codec


@pytest.fixture(params=["spectral", "encodec"])
def codec(request, spectral, encodec_folder):
    return spectral if request.param == "spectral" else Encodec.from_pretrained(str(encodec_folder))


def tokens_of(path, codec, variants=1, augmentation=CLEAN, folder="cache"):
    clips = path if isinstance(path, list) else corpus_at(path).clips
    return cache.cached_tokens(clips, variants, codec, augmentation, Path(folder), torch.device("cpu"))


def entries(folder="cache"):
    return sum(path.stat().st_size for path in Path(folder).glob("tokens/*/*.index")) // RECORD.itemsize


def tune(path, seconds):
    parts = [demo.tune("piano", "D", 120, np.random.default_rng(n)) for n in range(seconds // 6 + 1)]
    Path(path).parent.mkdir(exist_ok=True)
    soundfile.write(path, np.concatenate(parts)[: seconds * 32000], 32000)


def test_a_clips_tokens_do_not_depend_on_its_neighbour(codec):
    tune("both/a.wav", 1)
    tune("both/b.wav", 5)
    alone = codec.encode(torch.from_numpy(audio.read("both/a.wav", 32000))[None])[0]
    assert len(alone.unique()) > 10
    assert np.array_equal(tokens_of("both", codec)(0, 0), alone)


def test_a_long_file_in_chunks_gives_the_tokens_of_one_pass(codec):
    tune("long/a.wav", 65)
    whole = codec.encode(torch.from_numpy(audio.read("long/a.wav", 32000))[None])[0].numpy()
    chunked = tokens_of("long", codec)(0, 0)
    assert chunked.shape == (4, 3250)
    assert (chunked == whole).mean() > 0.999
    assert (chunked == whole)[:, 1495:1505].mean() > 0.9  # At a seam.


def test_segments_hear_only_their_own_audio(spectral):
    tune("cut/a.wav", 12)
    Path("cut/metadata.csv").write_text("file_name,start,end\na.wav,8,11\na.wav,1,3\na.wav,2,2.5\n")
    clips, samples = corpus_at("cut").clips, torch.from_numpy(audio.read("cut/a.wav", 32000))
    tokens = tokens_of(clips, spectral)
    for row, clip in enumerate(clips):
        expected = spectral.encode(samples[None, int(clip.start * 32000) : int(clip.end * 32000)])[0]
        assert np.array_equal(tokens(row, 0), expected)


def test_tokens_are_16_bit_mapped_and_small_to_send_to_a_worker(songs, spectral):
    tokens = tokens_of(songs, spectral)
    assert tokens(3, 0).dtype == np.uint16
    assert not tokens(3, 0).flags.writeable
    assert len(pickle.dumps(tokens)) < 2000
    assert np.array_equal(pickle.loads(pickle.dumps(tokens))(3, 0), tokens(3, 0))
    assert len(list(Path("cache").rglob("*.data"))) == 1


def test_moved_audio_is_not_encoded_again_and_added_audio_alone_is(songs, spectral):
    tokens_of(songs, spectral)
    tokens_of(shutil.copytree(songs, "moved"), spectral)
    assert entries() == 8
    tone("moved/new.wav")
    tokens_of("moved", spectral)
    assert entries() == 9


def test_audio_swapped_under_the_same_name_size_and_time_is_encoded_again(spectral):
    path = tone("one/a.wav")
    before, stat = tokens_of("one", spectral)(0, 0).copy(), path.stat()
    path.write_bytes(tone("other/b.wav").read_bytes())
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert np.array_equal(tokens_of("one", spectral)(0, 0), tokens_of("other", spectral, folder="fresh")(0, 0))
    assert entries() == 2
    assert before.shape == (4, 50)


def test_other_codec_weights_or_other_augmentation_get_other_entries(songs, spectral):
    tokens_of(songs, spectral, 2, Augmentation(transforms=[Gain()], identity="gain"))
    tokens_of(songs, spectral, 2, Augmentation(transforms=[Shift()], identity="shift"))
    assert entries() == 8 + 8 + 8  # The clean variants are shared.
    spectral.codes[0, 0, 0] += 1
    tokens_of(songs, spectral)
    assert entries() == 32


def test_variants_differ_and_their_lengths_follow_their_speeds(spectral):
    tune("one/a.wav", 9)
    tokens = tokens_of("one", spectral, 4, Augmentation([0.9, 1.0, 1.1], [Shift(), Gain()]))
    assert sorted(tokens(0, variant).shape[1] for variant in range(4)) == [410, 450, 450, 500]
    assert len({tokens(0, variant).tobytes() for variant in range(4)}) == 4


def test_an_interrupted_build_goes_on_where_it_stopped(spectral, monkeypatch):
    for n in range(5):
        tone(f"many/{n}.wav", 21 + n)
    monkeypatch.setitem(cache.BATCH_SECONDS, "cpu", 20)
    calls, encode = [], spectral.encode

    def interrupted(audio):
        calls.append(audio.shape[1] // 32000)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return encode(audio)

    spectral.encode = interrupted
    with pytest.raises(KeyboardInterrupt):
        tokens_of("many", spectral)
    with open(next(Path("cache").rglob("*.index")), "ab") as index:
        index.write(b"half a record")
    tokens = tokens_of("many", spectral)
    assert calls == [21, 22, 23, 23, 24, 25]
    fresh = tokens_of("many", spectral, folder="fresh")
    assert all(np.array_equal(tokens(n, 0), fresh(n, 0)) for n in range(5))


@pytest.mark.parametrize("damage", [lambda b: b[:100] + b"\xff" * 9 + b[109:], lambda b: b[:-5], lambda b: b""])
def test_a_damaged_entry_is_rebuilt(songs, spectral, damage, capfd):
    tokens = tokens_of(songs, spectral)
    before = [tokens(n, 0).copy() for n in range(8)]
    shard = next(Path("cache").rglob("*.data"))
    shard.write_bytes(damage(shard.read_bytes()))
    tokens = tokens_of(songs, spectral)
    assert "damaged" in capfd.readouterr().err
    assert all(np.array_equal(tokens(n, 0), before[n]) for n in range(8))


def test_a_file_that_goes_bad_after_the_audit_is_named_and_not_cached(spectral):
    path = tone("one/a.wav")
    clips = corpus_at("one").clips
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"a\.wav: it changed after it was checked"):
        tokens_of(clips, spectral)
    assert entries() == 0


@pytest.mark.slow
def test_two_runs_can_build_one_cache_at_once(songs):
    for process in [launch(*train_command(songs, run, "cache.path=cache")) for run in ("a", "b")]:
        finish(process)
    assert entries("cache/v1") == 7 * 3 + 1
    assert Path("a/metrics.jsonl").read_text().count("train/ce") == 4


def test_the_store_finds_keys_that_end_in_zero_bytes(tmp_path):
    store, keys = Store(tmp_path / "store"), [b"a" * 15 + b"\0", b"\0" * 16, key_of(1)]
    with store.appending() as put:
        put({key: key * 2 for key in keys})
    *places, absent = store.locate([*keys, key_of(2)])
    assert [bytes(store.read(place)) for place in places] == [key * 2 for key in keys]
    assert absent["shard"] < 0


def test_the_cache_command_lists_and_clears(train, cli):
    train("cache.path=cache")
    Path("cache/mine.txt").write_text("not the cache's")
    assert "encoded variants: 22" in cli("cache", "--path", "cache")
    cli("cache", "clear", "tokens", "--path", "cache")
    listed = cli("cache", "--path", "cache")
    assert "audio files checked: 8" in listed
    assert "tokens" not in listed
    cli("cache", "clear", "--path", "cache")
    assert "is empty" in cli("cache", "--path", "cache")
    assert Path("cache/mine.txt").exists()


def test_clearing_waits_for_every_rank_that_is_filling_the_cache():
    folder = Path("cache/v1/tokens/some")
    with locked(folder, 3):
        clearing = threading.Thread(target=main, args=(["cache", "clear", "--path", "cache"],))
        clearing.start()
        clearing.join(0.5)
        assert folder.exists()
    clearing.join()
    assert not folder.exists()


def test_a_wrong_sample_rate_is_refused_before_the_codec_is_fitted(train):
    assert "is not the codec's 32000" in train("sample_rate=44100", "cache.path=cache", code=2)
    assert not Path("cache/v1/codecs").exists()


EDITABLE = """
import audiotrain

LOUDER = {gain}


def scaled(audio):
    return audio * LOUDER


class Transform:
    def __call__(self, samples, sample_rate):
        return scaled(samples)


@audiotrain.register("codec", "editable")
class Editable(audiotrain.Codec):
    sample_rate, hop, codebooks, codebook_size = 400, 4, 4, 16

    def encode(self, audio):
        return ((scaled(audio).clamp(-1, 1) + 1) * 7.5).round().long().unflatten(1, (-1, 4)).mT

    def decode(self, tokens):
        return tokens.mT.flatten(1) / 7.5 - 1
"""


@pytest.mark.slow
@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize(
    "choice", [["codec=editable"], ["augment.transforms.mine={_target_:lab.Transform}", "codec.codebook_size=16"]]
)
def test_editing_a_plug_in_makes_its_tokens_again_and_a_comment_does_not(songs, monkeypatch, choice):
    def cached_after(source):
        lab = ModuleType("lab")  # It has no file, like a notebook.
        exec(source, vars(lab))
        monkeypatch.setitem(sys.modules, "lab", lab)
        settings = ["cache.path=cache", "cache.variants=2", "dataset.segment_duration=1"]
        audiotrain.build("musicgen/mini", songs, [*choice, *settings])
        return sum(path.stat().st_size for path in Path("cache").glob("v1/tokens/*/*.data"))

    first = cached_after(EDITABLE.format(gain=1))
    assert cached_after("# A comment.\n" + EDITABLE.format(gain=1)) == first
    assert cached_after(EDITABLE.format(gain=2)) > first
