import types
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import BRIEF, assert_same_weights, small, train_command, with_melody

import audiotrain
from audiotrain import audio
from audiotrain.codec import chroma
from audiotrain.commands.main import main
from audiotrain.corpus import demo
from audiotrain.nn.conditioners import Prompt
from audiotrain.utils.hub import import_without

MELODY = "conditioners.melody.use=true"
C, E, G, A = 0, 4, 7, 9


def notes(classes, seconds=0.5, rate=32000):
    hertz = np.repeat([440 * 2 ** ((note - A) / 12) * 2 for note in classes], round(seconds * rate))
    return (0.3 * np.sin(2 * np.pi * hertz.cumsum() / rate)).astype(np.float32)


@pytest.fixture(scope="module")
def tunes(tmp_path_factory):
    """A plain folder, with no captions."""
    folder = tmp_path_factory.mktemp("tunes")
    for number in range(12):
        audio.write(folder / f"{number}.wav", notes(np.random.default_rng(number).choice([C, E, G, A], 8)), 32000)
    return folder


@pytest.fixture(scope="module")
def melody_run(tunes, tmp_path_factory, shared_cache):
    run = tmp_path_factory.mktemp("melody") / "run"
    settings = (
        MELODY,
        "conditioners.beat.use=false",  # So small a model would take each note's timing from the grid alone.
        "optim.steps=400",
        "generate.every_steps=400",
        "augment.speeds=[1]",
        "datasource.valid_fraction=0.2",
    )
    assert main(train_command(tunes, run, *settings)) == 0
    return run


@pytest.fixture
def their_chroma(monkeypatch):
    """transformers' extractor. torchaudio does not load beside every torch, and gives it only `torch.stft`."""
    from transformers.utils import is_torchaudio_available

    is_torchaudio_available()  # It remembers the answer, and would trip over the stand-in.
    module = import_without("transformers.models.musicgen_melody.feature_extraction_musicgen_melody", "torchaudio")

    def spectrogram(n_fft, hop_length, **_):
        window = torch.hann_window(n_fft)
        return lambda sound: (
            torch.stft(sound.squeeze(1), n_fft, hop_length, window=window, return_complex=True).abs() ** 2
        )

    transforms = types.SimpleNamespace(Spectrogram=spectrogram)
    monkeypatch.setattr(module, "torchaudio", types.SimpleNamespace(transforms=transforms), raising=False)
    extractor = module.MusicgenMelodyFeatureExtractor()
    return lambda sound: extractor(sound, sampling_rate=32000, return_tensors="np").input_features[0].argmax(1)


@pytest.mark.parametrize("samples", [100, 16384, 20001, 32768, 32769, 200_000])
def test_chroma_is_that_of_transformers_at_any_length_and_in_any_blocks(their_chroma, samples):
    rng = np.random.default_rng(samples)
    sound = np.resize(demo.tune("flute", "D", 120, rng), samples) + rng.normal(0, 0.1, samples).astype(np.float32)
    assert (
        list(chroma.chroma_of([sound]))
        == list(chroma.chroma_of(np.array_split(sound, 13)))
        == list(their_chroma(sound))
    )


def test_chroma_of_real_songs_is_that_of_transformers(their_chroma, data):
    first, second, *_ = sorted((data / "music/audio").iterdir())
    for path in (first, second):
        sound = audio.read(path, 32000, start=5, samples=30 * 32000)
        assert list(chroma.chroma_of([sound])) == list(their_chroma(sound))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 32000, 1), ("a.mp3", 44100, 2), ("a.flac", 8000, 1)])
def test_it_follows_a_new_tune_of_any_format_past_its_window(cli, melody_run, name, rate, channels):
    tune = [G, C, A, E, E, C, G, A, C]
    audio.write(name, np.tile(notes(tune, rate=rate), (channels, 1)).squeeze(), rate)
    cli("generate", melody_run, "--melody", name, "--seed", 0, "--out", "out.wav")
    assert soundfile.info("out.wav").duration == pytest.approx(4.5, abs=0.1)
    heard = chroma.chroma_of([audio.read("out.wav", 32000)])
    assert chroma.agreement(chroma.chroma_of([notes(tune)]), heard) > 0.75
    assert chroma.agreement(chroma.chroma_of([notes(tune[::-1])]), heard) < 0.5


@pytest.mark.slow
def test_a_short_tune_repeats_and_the_stream_is_the_same_music(melody_run):
    audio.write("tune.wav", notes([C, G], seconds=0.512), 32000)
    model = audiotrain.load(melody_run)
    options = {"melody": "tune.wav", "duration": 4.096, "seed": 1}
    chunks = list(model.stream(**options))
    assert torch.equal(torch.cat([chunk.tokens for chunk in chunks], 1), model.generate_tokens("", **options))
    heard = chroma.chroma_of([chunk.samples for chunk in chunks])
    assert chroma.agreement(np.tile(chroma.chroma_of([notes([C, G], seconds=0.512)]), 4), heard) > 0.75


@pytest.mark.slow
def test_it_also_plays_without_a_tune(melody_run):
    assert audiotrain.load(melody_run).generate(seed=0).std() > 0.01


@pytest.mark.slow
def test_evaluate_sets_the_given_tune_beside_another(melody_run):
    scores = audiotrain.evaluate(melody_run, scorer="none", limit=8)
    assert scores["real"]["melody"] == 1
    assert scores["model"]["melody"] > 0.7 > scores["model"]["other_melody"]
    assert "on the given tune's note" in str(scores)


@pytest.mark.slow
def test_a_melody_that_cannot_be_used_is_refused_and_never_overwritten(cli, melody_run, trained):
    audio.write("silent.wav", np.zeros(8000, np.float32), 8000)
    Path("text.wav").write_text("no audio")
    assert "silent.wav is silent" in cli("generate", melody_run, "--melody", "silent.wav", "--out", "a.wav", code=2)
    audio.write("blip.wav", notes([C], seconds=0.05), 32000)
    assert "less than one note" in cli("generate", melody_run, "--melody", "blip.wav", "--out", "a.wav", code=2)
    assert "text.wav" in cli("generate", melody_run, "--melody", "text.wav", "--out", "a.wav", code=2)
    assert "gone.wav" in cli("generate", melody_run, "--melody", "gone.wav", "--out", "a.wav", code=2)
    assert "solver=musicgen/melody" in cli("generate", trained, "--melody", "silent.wav", "--out", "a.wav", code=2)
    audio.write("tune.wav", notes([C]), 32000)
    before = Path("tune.wav").read_bytes()
    cli("generate", melody_run, "--melody", "tune.wav", "--out", "tune.wav", code=2)
    assert Path("tune.wav").read_bytes() == before


@pytest.mark.parametrize("cache", ["true", "false"])
def test_a_crop_is_given_the_tune_that_it_has_at_its_speed(tunes, cache):
    arguments = small(tunes, conditioners__melody__use="true", cache__use=cache, augment__speeds="[0.89,1.12]")
    batches = audiotrain.build(**arguments).datamodule.batches
    source = batches.source
    segments = [segment for step in range(6) for segment in batches.segments(step)]
    assert len({segment.audio.speed for segment in segments}) > 1
    shares = []
    for segment in segments:
        window = source.framing.read(segment.audio, segment.first, segment.frames)
        played = torch.nn.functional.interpolate(window.samples[None, None], window.frames * 640, mode="linear")[0, 0]
        crop = played[window.keep.start * 640 : window.keep.stop * 640].numpy()
        shares.append(
            chroma.agreement(chroma.chroma_of([crop]), source.full_prompt(segment).features["melody"].argmax(1))
        )
    assert np.mean(shares) > 0.85


@pytest.mark.slow
def test_chroma_is_worked_out_once(train, tunes, monkeypatch):
    train(MELODY, dset=tunes)
    monkeypatch.setattr("audiotrain.models.melody.ChromaReader.cache_entry", None)
    train(MELODY, dset=tunes, run="again")
    assert_same_weights("run", "again")


def test_a_model_that_is_given_a_tune_starts_as_it_was(songs, trained):
    grown = audiotrain.build(**small(songs, init_from=trained, conditioners__melody__use="true")).model.eval()
    base = audiotrain.load(trained)
    tokens = torch.randint(32, (1, 4, 10))
    prompt = Prompt("a flute tune")
    expected = base.lm(tokens, base.context([prompt]))
    torch.testing.assert_close(grown.lm(tokens, grown.context([with_melody(prompt, [C, G])])), expected)


@pytest.mark.slow
def test_a_published_melody_model_streams_past_its_window_and_is_evaluated(melody_folder, tunes):
    model = audiotrain.load(melody_folder)
    model.window = 20
    options = {"duration": 1, "seed": 0, "temperature": 0}
    first, second = (model.generate_tokens("piano", melody=tunes / name, **options) for name in ("0.wav", "1.wav"))
    assert not torch.equal(first, second)
    chunks = model.stream("piano", melody=tunes / "0.wav", **options)
    assert torch.equal(torch.cat([chunk.tokens for chunk in chunks], 1), first)
    assert "melody" in audiotrain.evaluate(model, tunes, scorer="none", limit=2)["model"]


@pytest.mark.slow
def test_a_melody_is_a_condition_like_any_other_and_may_be_a_tensor(melody_run):
    model = audiotrain.load(melody_run)
    audio.write("tune.wav", notes([E, A, C]), 32000)
    by_flag = model.generate_tokens(melody="tune.wav", seed=0)
    assert torch.equal(model.generate_tokens(conditions={"melody": "tune.wav"}, seed=0), by_flag)

    features = model.conditioner.named["melody"].extract(torch.from_numpy(notes([E, A, C])), 32000, 75)
    heard = chroma.chroma_of([model.generate(conditions={"melody": features}, seed=0)])
    assert chroma.agreement(chroma.chroma_of([notes([E, A, C])]), heard) > 0.7


@pytest.mark.slow
def test_a_fine_tune_gives_no_label_to_a_model_that_has_no_cross_attention_to_read_it(cli, train, tunes, songs):
    train(MELODY, "optim.steps=1", dset=tunes, run="base")
    settings = ("init_from=base", "conditioners.labels.names=[artist]", "optim.steps=1", "run_dir=run")
    assert "not used: the label artist" in cli("solver=musicgen/mini", *BRIEF, f"dset={songs}", *settings)
    assert audiotrain.load("run").generate(duration=0.1).any()
