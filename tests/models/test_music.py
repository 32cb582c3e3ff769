import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyloudnorm
import pytest
import soundfile
import torch
from helpers import RELEASE, beeps, checkpoint, read_beeps

import audiotrain
from audiotrain.codec.base import decode_stream
from audiotrain.codec.pretrained import Encodec


@pytest.fixture(scope="module")
def model(trained):
    return audiotrain.load(trained)


def test_one_text_gives_one_clip_and_a_list_gives_one_each(model):
    assert model.generate("calm piano", duration=0.5).shape == (16000,)
    assert model.generate(["a", "b", ""], duration=0.5).shape == (3, 16000)
    assert model.generate(duration=0.001).shape == (640,)


def test_the_seed_decides_the_audio(model):
    first, again, other = (model.generate("a flute tune", seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("option", [{"guidance": 9}, {"temperature": 0.1}, {"top_k": 2}, {"top_p": 0.2}])
def test_each_sampling_option_has_an_effect(model, option):
    assert not torch.equal(model.generate_tokens("flute", seed=1, **option), model.generate_tokens("flute", seed=1))


def test_audio_longer_than_the_trained_window_continues_from_it(model):
    long = model.generate_tokens("flute", duration=3.3, seed=1)
    assert long.shape == (4, 165)
    assert torch.equal(long[:, :50], model.generate_tokens("flute", seed=1))
    assert 0 <= long.min() <= long.max() < 32


def test_generate_writes_a_file_or_one_for_each_line(cli, trained):
    assert "new to the model and will not steer it: kazoo" in cli(
        "generate", trained, "--text", "a kazoo", "--out", "x/a.flac"
    )
    assert soundfile.info("x/a.flac").samplerate == 32000
    Path("lines.txt").write_bytes("a flute tune\r\n\r\nit's, #1 歌\r\n".encode("utf-16"))
    cli("generate", trained, "--text-file", "lines.txt", "--out", "many", "--duration", 0.2)
    assert sorted(os.listdir("many")) == ["0000.wav", "0001.wav"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--label artist=Anna", "Did you mean Ana? It knows: Ana, Bo"),
        ("--label album=x", "Its labels: artist"),
        ("--label Ana", "NAME=VALUE"),
        ("--duration 0", "duration"),
        ("--top-p 3", "top_p"),
        ("--temperature nan", "temperature"),
        ("--out a.xyz", ".wav"),
        ("--device cuda:99", "cuda:99"),
        ("--text-file nowhere.txt", "nowhere.txt"),
    ],
)
def test_a_bad_option_is_explained(cli, trained, arguments, message):
    assert message in cli("generate", trained, "--out", "a.wav", *arguments.split(), code=2)
    assert not Path("a.wav").exists()


def test_an_export_holds_the_chosen_weights_and_never_overwrites(cli, trained):
    stored = checkpoint(trained)
    cli("export", trained, "ema")
    cli("export", trained / "checkpoints/step_000006.ckpt", "raw", "--weights", "raw")
    assert sorted(os.listdir("ema")) == ["README.md", "config.json", "model.safetensors"]
    assert torch.equal(audiotrain.load("ema").lm.heads.weight, stored["ema"]["lm.heads.weight"])
    assert torch.equal(audiotrain.load("raw").lm.heads.weight, stored["state_dict"]["model.lm.heads.weight"])
    assert not torch.equal(stored["ema"]["lm.heads.weight"], stored["state_dict"]["model.lm.heads.weight"])
    assert "already exists" in cli("export", trained, "raw", code=2)


@pytest.mark.slow
def test_an_export_with_encodec_and_t5_loads_offline_alone_and_without_lightning(cli, songs, encodec_folder, t5_folder):
    shutil.copytree(encodec_folder, "codec")
    cli(
        *("solver=musicgen", "model=mini", f"dset={songs}", "run_dir=run", "compression_model_checkpoint=codec"),
        *(f"conditioners.description.t5.name={t5_folder}", "optim.steps=2", "dataset.segment_duration=0.4"),
    )
    expected = audiotrain.load("run").generate_tokens("a flute tune", seed=3).tolist()
    cli("export", "run", "export")
    os.rename("export", "moved")
    shutil.rmtree("run")
    shutil.rmtree("codec")
    script = (
        "import audiotrain, sys; model = audiotrain.load('moved'); assert model.generate('x').shape == (12800,);"
        "print(model.generate_tokens('a flute tune', seed=3).tolist());"
        "assert not {'lightning', 'pytorch_lightning', 'hydra'} & set(sys.modules)"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("empty").absolute())}
    done = subprocess.run([sys.executable, "-c", script], env=offline, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == expected


def test_the_wrong_kind_of_file_is_told_for_what_it_is(cli, train, trained, encodec_folder):
    torch.save({"best_state": {}}, "other.pt")
    Path("junk.ckpt").write_text("junk")
    Path("empty").mkdir()
    cli("export", trained, "export")
    for path, message in {
        "other.pt": "from another program",
        "junk.ckpt": "damaged",
        "empty": "holds no model",
        "nowhere": "does not exist",
        encodec_folder: "is a codec",
        "export/model.safetensors": "export's folder",
    }.items():
        assert message in cli("generate", path, "--out", "a.wav", code=2)
    assert "is an export" in train("resume_from=export", code=2)
    os.truncate("export/model.safetensors", 5000)
    assert "damaged or incomplete" in cli("generate", "export", "--out", "a.wav", code=2)


def test_a_newer_format_is_refused_and_stored_content_is_never_run(cli, trained):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save(checkpoint(trained) | {"trap": Trap()}, "trap.ckpt")
    cli("generate", "trap.ckpt", "--out", "a.wav", code=2)
    cli("export", trained, "export")
    file = Path("export/config.json")
    description = json.loads(file.read_text())
    file.write_text(json.dumps(description | {"codec": {"kind": "os.mkdir", "_target_": "os.mkdir", "path": "ran"}}))
    cli("generate", "export", "--out", "a.wav", code=2)
    assert not Path("ran").exists()
    file.write_text(json.dumps(description | {"audiotrain_format": 99}))
    assert "format 99" in cli("generate", "export", "--out", "a.wav", code=2)


@pytest.mark.parametrize("chunk_duration", [0.02, 0.5])
def test_streaming_gives_the_tokens_of_the_whole_call_as_they_are_made(model, chunk_duration):
    steps, options = [], {"duration": 2.5, "seed": 4}
    with model.lm.heads.register_forward_hook(lambda *_: steps.append(1)):
        stream = model.stream("flute", chunk_duration=chunk_duration, **options)
        first = next(stream)
        assert len(steps) < 40
    chunks = [first, *stream]
    assert torch.equal(torch.cat([chunk.tokens for chunk in chunks], 1), model.generate_tokens("flute", **options))
    assert [len(chunk.samples) for chunk in chunks] == [640 * chunk.tokens.shape[1] for chunk in chunks]


def test_decoding_in_pieces_equals_decoding_at_once(encodec_folder):
    codec, tokens = Encodec.from_pretrained(str(encodec_folder)), torch.randint(2048, (4, 160))
    whole = codec.decode(tokens[None])[0].numpy()
    pieces = np.concatenate([samples for _, samples in decode_stream(codec, tokens.split(7, 1), 30)])
    assert np.abs(pieces - whole).max() < 0.02 * whole.std()


def test_long_music_never_holds_more_than_a_window_or_decodes_more_than_a_piece(trained, monkeypatch):
    model, caches, decoded = audiotrain.load(trained), [], []
    new_cache, decode = model.lm.transformer.new_cache, model.codec.decode
    model.lm.transformer.new_cache = lambda capacity: caches.append(capacity) or new_cache(capacity)
    model.codec.decode = lambda tokens: decoded.append(tokens.shape[2]) or decode(tokens)
    monkeypatch.setattr("audiotrain.models.base.DECODED_SECONDS", 1)
    assert model.generate("flute", duration=6).shape == (6 * 32000,)
    assert max(caches) == 50 + 4
    assert max(decoded) <= 50 + 2 * 8


@pytest.mark.slow
def test_music_carries_on_from_the_end_of_a_recording(train, cli):
    Path("two").mkdir()
    for name in "ac":
        soundfile.write(f"two/{name}.wav", beeps(name, seconds=2), 8000)
    train("optim.steps=60", "optim.lr=2e-2", dset="two")
    for letters in ("ac", "ca"):
        soundfile.write("prompt.wav", beeps(letters, seconds=1), 8000)
        cli("generate", "run", "--prompt-audio", "prompt.wav", "--duration", 0.4, "--temperature", 0, "--out", "a.wav")
        assert soundfile.info("a.wav").duration == 0.4
        assert read_beeps(*soundfile.read("a.wav")) == letters[-1]


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3"])
def test_output_has_the_asked_loudness_never_clips_and_is_never_named_by_its_prompt(cli, trained, kind):
    Path("lines.txt").write_text("../../escape\nCON: a/b?\nflute\n")
    for folder, lufs in (("quiet", -30), ("loud", -1)):
        options = ("--format", kind, "--loudness", lufs, "--seed", 0, "--batch-size", 2)
        cli("generate", trained, "--text-file", "lines.txt", "--out", folder, *options)
        assert sorted(os.listdir(folder)) == [f"000{n}.{kind}" for n in range(3)]
    assert pyloudnorm.Meter(32000).integrated_loudness(soundfile.read(f"quiet/0002.{kind}")[0]) == pytest.approx(
        -30, abs=0.6
    )
    assert 0.7 < np.abs(soundfile.read(f"loud/0002.{kind}")[0]).max() < 0.99


def test_the_prompt_recording_is_never_overwritten_and_a_second_text_never_dropped(cli, trained):
    soundfile.write("a.wav", beeps("ab"), 8000)
    assert "would replace" in cli("generate", trained, "--prompt-audio", "a.wav", "--out", "./a.wav", code=2)
    assert "--text-file" in cli("generate", trained, "--text", "a", "--text", "b", "--out", "b.wav", code=2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: model.generate("a", durration=3), "Did you mean duration"),
        (lambda model: model.generate("a", duration="3"), "number of seconds"),
        (lambda model: model.generate("a", labels="artist=Ana"), "dictionary"),
        (lambda model: model.generate("a", prompt_audio=np.zeros(9)), "path of a file"),
        (lambda model: model.to_tokens(np.zeros((900, 2))), "must be mono"),
        (lambda model: model.to_audio(torch.zeros(9).long()), "must be .4, frames"),
    ],
)
def test_a_mistake_in_python_is_a_user_error(model, mistake, message):
    with pytest.raises(audiotrain.UserError, match=message):
        mistake(model)
    assert model.to_audio(model.to_tokens(np.zeros(1000))).shape == (1280,)


def test_a_stream_names_its_own_mistakes_and_tokens_may_be_numpy(trained):
    model = audiotrain.load(trained)
    for one in (model, audiotrain.load(RELEASE / "voice_export")):
        with pytest.raises(audiotrain.UserError, match="one text"):
            one.stream(["a", "b"])
    with pytest.raises(audiotrain.UserError, match="chunk_duration must"):
        model.stream("flute", chunk_duration=0)
    tokens = model.generate_tokens("flute", duration=0.3)
    assert np.array_equal(model.to_audio(tokens.numpy().astype(np.uint16)), model.to_audio(tokens))


def test_a_low_temperature_does_not_hold_notes_longer_than_the_model_would_in_any_window(trained):
    model = audiotrain.load(trained)
    likelier = torch.zeros(model.lm.heads.out_features)
    likelier[:: model.lm.codebook_size] = 4  # One token has about two chances in three.
    model.lm.heads.weight.data.zero_()
    model.lm.heads.bias = torch.nn.Parameter(likelier)
    model.lm.fast = False
    tokens = model.generate_tokens(["flute"] * 8, duration=4, temperature=0.5, top_k=0, guidance=1, seed=0)
    is_held = (tokens == 0).float()
    assert 0.6 < is_held[..., : model.window].mean() < 0.85
    assert 0.6 < is_held[..., 2 * model.window :].mean() < 0.8
