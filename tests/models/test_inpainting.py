"""In-painting and variations, through a user's own class whose `infill` draws random tokens."""

import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from helpers import ROOT, small

import audiotrain
from audiotrain import UserError, audio
from audiotrain.audio.tags import TempoTags
from audiotrain.commands.main import main
from audiotrain.corpus import demo
from audiotrain.models.inpainting import parse_span


class Scribbler(audiotrain.nn.LanguageModel):
    def infill(self, tokens, masked, context, sampling, generator):
        logits = torch.zeros(*tokens.shape, self.codebook_size)
        return torch.where(masked, audiotrain.nn.sample(logits, sampling, generator), tokens)


def tune(bpm=120, seed=0):
    """Six seconds at 32 kHz, which start on a beat."""
    return demo.tune("piano", "C", bpm, np.random.default_rng(seed))


def song(path, seconds=2.0, rate=44100, subtype="PCM_24", gains=(0.5, 0.2)):
    """Noise fills every bit of its samples."""
    wave = soxr.resample(tune()[: round(seconds * demo.RATE)], demo.RATE, rate)[:, None] * np.array(gains)
    soundfile.write(path, wave + 1e-4 * np.random.default_rng(0).normal(size=wave.shape), rate, subtype)
    return soundfile.read(path, always_2d=True)[0]


@pytest.fixture(scope="module")
def export(tmp_path_factory, shared_cache):
    """A mono model at 32 kHz with a window of a second, a beat grid and a melody."""
    folder = tmp_path_factory.mktemp("scribbler")
    (folder / "tunes").mkdir()
    for seed in range(2):
        soundfile.write(folder / f"tunes/{seed}.wav", tune(seed=seed), demo.RATE)
    settings = {"model._target_": f"{__name__}.Scribbler", "conditioners__melody__use": True, "cache__variants": 1}
    job = audiotrain.build(**small(folder / "tunes", folder / "run", **settings))
    return audiotrain.export(job.model, folder / "export").path


@pytest.fixture(scope="module")
def model(export):
    return audiotrain.load(export, plugins=[sys.modules[__name__]])


@pytest.fixture
def generate(cli, export):
    return lambda *options, code=0: cli("generate", export, "--plugin", __name__, "--seed", 0, *options, code=code)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "gains", "span"),
    [
        ("a.wav", 44100, "PCM_24", (0.5, 0.2), (0.7, 1.1)),
        ("a.flac", 48000, "PCM_24", (0.01, 0.02), (0, 0.3)),
        ("a.flac", 22050, "PCM_16", (1,), (1.7, 2)),
        ("a.wav", 96000, "PCM_32", (0.5,), (0.3, 1.7)),  # Longer than the window.
        ("a.wav", 8000, "FLOAT", (9, 9), (0.5, 0.9)),  # Above full scale.
    ],
)
def test_only_the_span_changes_and_it_has_the_level_of_its_surroundings(generate, name, rate, subtype, gains, span):
    before = song(name, 2, rate, subtype, gains)
    generate("--input", name, "--inpaint", "{}-{}".format(*span), "--out", f"new_{name}")
    after, info = soundfile.read(f"new_{name}", always_2d=True)[0], soundfile.info(f"new_{name}")
    assert (info.samplerate, info.subtype, after.shape) == (rate, subtype, before.shape)
    inside = np.arange(*(round(time * rate) for time in span))
    around = np.delete(before, inside, 0)
    np.testing.assert_array_equal(np.delete(after, inside, 0), around)
    assert (after[inside] != before[inside]).mean() > 0.99
    np.testing.assert_allclose(after[inside].std(0), around.std(0), rtol=0.15)
    # The crossfades begin and end on the recording's own samples, so they cannot click.
    for edge in {inside[0], inside[-1]} - {0, len(before) - 1}:
        np.testing.assert_allclose(after[edge], before[edge], atol=1e-3 * max(gains))


def test_a_pipe_keeps_the_users_samples_too(export, capfdbinary):
    before = song("a.wav")
    assert main(["generate", str(export), "--plugin", __name__, "--input", "a.wav", "--inpaint=1-end", "--out=-"]) == 0
    Path("piped.wav").write_bytes(capfdbinary.readouterr().out)
    after = soundfile.read("piped.wav")[0]
    assert after.shape == before.shape
    np.testing.assert_array_equal(after[:44100], before[:44100])


def test_a_variation_moves_away_from_the_input_as_the_number_grows(model):
    before = song("a.wav").T
    np.testing.assert_array_equal(model.generate(input="a.wav", vary=0), before)
    own = model.generate_tokens(input="a.wav", vary=0)
    changed = [(model.generate_tokens(input="a.wav", vary=vary, seed=1) != own).any(0) for vary in (0.1, 0.3, 0.7, 1)]
    assert [float(one.float().mean()) for one in changed] == pytest.approx([0.1, 0.3, 0.7, 1], abs=0.011)
    assert changed[1][changed[0]].all()


def test_a_varied_span_is_all_that_changes_however_it_is_read(model):
    before = song("a.wav").T
    options = {"input": "a.wav", "inpaint": (0.5, 1.5), "vary": 0.4, "seed": 3}
    after = model.generate(**options)
    assert np.flatnonzero((after != before).any(0))[[0, -1]] / 44100 == pytest.approx([0.5, 1.5], abs=0.001)
    chunks = list(model.stream(chunk_duration=0.02, **options))
    np.testing.assert_allclose(np.concatenate([chunk.samples for chunk in chunks], 1), after, atol=1e-6)
    together = model.generate_tokens(["", ""], **options)
    assert torch.equal(together[0], torch.cat([chunk.tokens for chunk in chunks], 1))
    assert not torch.equal(together[0], together[1])


def test_new_audio_lies_where_the_recordings_own_would(model):
    """With one frame redrawn, a variation is the codec's round trip."""
    before = song("a.wav", 3, 48000, gains=(0.5,))[:, 0]
    after = model.generate(input="a.wav", inpaint="1.013-2.5", vary=0.001, seed=0)
    own, new = (np.abs(sound[52800:115200]).reshape(-1, 240).mean(1) for sound in (before, after))
    lags = range(-20, 21)
    assert abs(max(lags, key=lambda lag: np.roll(new, lag) @ own)) <= 2  # 10 ms.


@pytest.mark.parametrize("is_a_gap", [False, True])
def test_the_span_follows_the_recordings_own_beat_and_the_chords_start_in_its_bar(model, is_a_gap):
    drums = np.tile(np.random.default_rng(0).normal(size=9600) * np.exp(-np.arange(9600) / 600), 40) / 5  # 100 bpm.
    drums[::38400] = 1
    if is_a_gap:
        drums[115200:268800] = 0
    soundfile.write("a.wav", np.pad(drums, (3200, 0)), 16000)
    features = model.take("", input="a.wav", inpaint="7.4-17", chords="Am F", bpm=100).options.features
    place, _, bpm = features["beat"][370:850].T
    assert bpm == pytest.approx(100, abs=1)
    assert np.abs((place - (np.arange(370, 850) / 50 - 0.2) / 0.6 + 0.5) % 1 - 0.5).max() < 0.1
    downbeat = 7.4 + (-place[0] + 0.5) % 4 * 0.6 - 0.3
    steps = np.round((downbeat + np.array([0.2, 2.6])) / 0.128).astype(int)
    assert sorted(features["melody"][steps].argmax(1)) == [5, 9]  # The roots, F and A.


def test_a_tagged_loop_keeps_its_grid_its_tags_and_its_seam(model):
    tags = TempoTags(133.3, (3, 4), 1, loop=True)
    audio.write("a.wav", tune()[1000:][: round(3 * 60 / 133.3 * 32000)], 32000, tempo=tags)
    request = model.take("", input="a.wav", vary=1, seed=0)
    assert request.tags == tags
    assert request.options.features["beat"][45] == pytest.approx([2, 3, 133.3], abs=0.01)
    before, after = audio.read("a.wav", 32000), np.concatenate(list(model.play(request)))
    np.testing.assert_allclose(after[[0, 1, -2, -1]], before[[0, 1, -2, -1]], atol=1e-4)


@pytest.mark.parametrize(("name", "bpm", "kept"), [("a.flac", 97.5, 97.5), ("a.mp3", 97, 97), ("a.flac", 1e-3, None)])
def test_a_recordings_tempo_tag_is_kept_if_it_is_plausible(model, name, bpm, kept):
    audio.write(name, tune()[:16000], 32000, tempo=TempoTags(bpm))
    assert model.take("", input=name, vary=0.5).tags == (kept and TempoTags(kept))


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        *((typed, (4, 6)) for typed in ("4-6", " 4 - 6 ", "4\u20136", "4s-6s", "4 to 6", "4..6", "0:04-0:06", [4, 6])),
        ("4.5 - 6", (4.5, 6)),
        ("4,5-6,25", (4.5, 6.25)),
        ("1:04-1:06.5", (64, 66.5)),
        ("1:00:00-END", (3600, np.inf)),
    ],
)
def test_a_span_is_read_as_people_type_it(typed, seconds):
    assert parse_span(typed) == seconds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"inpaint": span}, "one span of seconds") for span in ("4", "-1-2", "1-2,3-4", "", (1,), (np.nan, 1), 4)),
        ({"inpaint": "1.5-1"}, "start first"),
        ({"inpaint": "0:75-2:00"}, "under 60"),
        ({"inpaint": "1-3"}, "lasts 2.00 s"),
        ({"inpaint": "2-end"}, "lasts 2.00 s"),
        ({"inpaint": "1-1.01"}, "at least 0.05 s"),
        *(({"vary": vary}, "from 0 to 1") for vary in (30, -0.1, np.nan, "0.3", True)),
        ({}, "--inpaint 4-6"),
        ({"input": None, "vary": 0.3}, "--input"),
        ({"input": "missing.wav", "vary": 0.3}, "Cannot read missing.wav"),
        ({"vary": 0.3, "duration": 1}, "keeps its length"),
        ({"vary": 0.3, "bars": 2}, "keeps its length"),
        ({"vary": 0.3, "meter": "7/8"}, "quarter notes"),
    ],
)
def test_a_bad_request_says_what_is_wrong(model, options, message):
    song("a.wav")
    with pytest.raises(UserError, match=message):
        model.take("", **{"input": "a.wav"} | options)


def test_the_input_is_never_replaced(generate):
    song("a.wav")
    content = Path("a.wav").read_bytes()
    Path("link.wav").symlink_to("a.wav")
    for out in ("a.wav", "link.wav"):
        assert "which this command reads" in generate("--input=a.wav", "--vary=1", "--out", out, "--overwrite", code=2)
    assert Path("a.wav").read_bytes() == content


def test_a_format_that_cannot_keep_the_samples_says_so(generate):
    song("a.wav", 0.5, 96000, "FLOAT")
    assert "lossy" in generate("--input", "a.wav", "--vary", 0, "--out", "b.ogg")
    assert "24 bits" in generate("--input", "a.wav", "--vary", 0, "--out", "b.flac")
    assert "96,000" in generate("--input", "a.wav", "--vary", 0, "--out", "b.mp3", code=2)


def test_an_autoregressive_model_names_the_solver_that_can(cli):
    stored = ROOT / "tests/stored/format_2/export"
    assert "solver=magnet/mini" in cli("generate", stored, "--input=a.wav", "--inpaint=4-6", "--out=b.wav", code=2)
    assert "inpaint" not in audiotrain.load(stored).option_names()


def test_an_infill_that_leaves_a_token_masked_is_named(model, monkeypatch):
    song("a.wav")
    monkeypatch.setattr(Scribbler, "infill", lambda lm, tokens, mask, *_: tokens.masked_fill(mask, lm.padding_token))
    with pytest.raises(UserError, match=r"Scribbler\.infill must return"):
        model.generate(input="a.wav", vary=0.5)


@pytest.mark.parametrize("out", ["a.wav", "a.flac", "-"])
def test_a_loop_of_bars_is_written_exactly_and_says_its_tempo(export, model, capfdbinary, out):
    options = ["--bpm=187", "--bars=1", "--meter=3/4", "--loop", "--chords=Am", "--seed=0", "--out", out]
    assert main(["generate", str(export), "--plugin", __name__, *options]) == 0
    printed = capfdbinary.readouterr()
    assert b"1.0 s, 187 bpm, 3/4, 1 bar, loop" in (printed.err if out == "-" else printed.out)
    if out == "-":
        Path(out := "piped.wav").write_bytes(printed.out)
    written = soundfile.read(out)[0]
    assert len(written) == round(3 * 60 / 187 * 32000)
    made = model.generate(bpm=187, bars=1, meter="3/4", loop=True, chords="Am", seed=0)
    np.testing.assert_allclose(written, made * written.std() / made.std(), atol=1e-4)  # One gain, and no fades.
    assert (b"BPM=187" if out == "a.flac" else b"smpl") in Path(out).read_bytes()


def test_a_format_that_cannot_loop_says_so_once(generate):
    Path("lines.txt").write_text("one\ntwo\n")
    printed = generate("--text-file=lines.txt", "--bpm=240", "--bars=1", "--loop", "--format=mp3", "--out=loops")
    assert printed.count("Only WAV and FLAC loop exactly") == 1
    assert printed.count("240 bpm, 4/4, 1 bar, loop") == 2
