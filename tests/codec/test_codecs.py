import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import save_dac, save_encodec

import audiotrain
from audiotrain import audio
from audiotrain.codec import spectral
from audiotrain.codec.pretrained import Dac, Encodec, PackagedEncodec
from audiotrain.codec.spectral import Spectral
from audiotrain.corpus import demo
from audiotrain.utils.errors import UserError


def spectrum(samples):
    return torch.stft(samples, 2048, 512, window=torch.hann_window(2048), return_complex=True).abs().sqrt()


def test_the_spectral_codec_rebuilds_music_that_it_was_not_fitted_on(data):
    song = torch.from_numpy(audio.read(data / "music/audio/wesnoth_love_theme.ogg", 32000, samples=64 * 32000))
    seen, unseen = song.split(60 * 32000)
    codec = Spectral(codebook_size=128)
    codec.fit([seen])
    tokens = codec.encode(unseen[None])
    assert tokens.shape == (1, 4, 200)

    def error(tokens):
        return (spectrum(codec.decode(tokens)[0]) - spectrum(unseen)).norm() / spectrum(unseen).norm()

    assert error(tokens) < 0.5
    assert error(tokens) < 0.7 * error(tokens.flip(2))


def test_the_spectral_codec_fits_on_fewer_frames_than_it_has_codes():
    codec = Spectral()
    tune = torch.from_numpy(demo.tune("flute", "A", 120, np.random.default_rng(0)))[:6400]
    codec.fit([tune])
    rebuilt = codec.decode(codec.encode(tune[None]))[0]
    assert abs(torch.fft.rfft(rebuilt).abs().argmax() - torch.fft.rfft(tune).abs().argmax()) <= 1
    assert codec.decode(codec.encode(tune[None, :640])).shape == (1, 640)


@pytest.mark.parametrize("shape", [{}, {"sample_rate": 8000, "hop": 160, "window": 256, "mels": 96}])
def test_spectral_decoding_equals_dense_products_and_inverts_the_transform(monkeypatch, shape):
    codec = Spectral(codebook_size=32, **shape)
    tune = torch.from_numpy(demo.tune("piano", "D", 120, np.random.default_rng(0)))[: 80 * codec.hop]
    codec.fit([tune])
    tokens = codec.encode(tune.view(2, -1))
    fast = codec.decode(tokens)
    monkeypatch.setattr(spectral, "sparse_product", lambda matrix: matrix.matmul)
    assert (fast - codec.decode(tokens)).norm() < 1e-3 * fast.norm()

    # Started from its true phase, audio comes back whole.
    monkeypatch.setattr(spectral, "GRIFFIN_LIM_ROUNDS", 0)
    monkeypatch.setattr(torch, "polar", lambda *_: spectral.stft(fast, codec.taper, codec.hop // 2))
    torch.testing.assert_close(codec.decode(tokens), fast)


@pytest.mark.slow
def test_encodec_at_its_real_size_loads_from_a_folder_and_agrees_with_transformers(tmp_path):
    from transformers import EncodecModel

    codec = Encodec.from_pretrained(str(save_encodec(tmp_path)))
    assert (codec.sample_rate, codec.frame_rate, codec.codebooks, codec.codebook_size) == (32000, 50, 4, 2048)
    assert round(sum(weight.numel() for weight in codec.parameters()) / 1e6, 1) == 56.9
    tune = torch.from_numpy(demo.tune("piano", "E", 90, np.random.default_rng(1)))[None, :32000]
    with torch.no_grad():
        expected = EncodecModel.from_pretrained(tmp_path)(tune[:, None])
    tokens = codec.encode(tune)
    assert len(tokens.unique()) > 50
    assert torch.equal(tokens, expected.audio_codes[0])
    torch.testing.assert_close(codec.decode(tokens), expected.audio_values[:, 0])
    assert not any(weight.requires_grad for weight in codec.parameters())
    assert not any(module.training for module in codec.train().modules())


def test_encodec_with_the_old_weight_norm_names_loads_the_same(encodec_folder, tmp_path):
    old = shutil.copytree(encodec_folder, tmp_path / "old") / "model.safetensors"
    weights = safetensors.torch.load(old.read_bytes())
    former_names = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    for new, former in former_names.items():
        weights = {name.replace(new, former): tensor for name, tensor in weights.items()}
    safetensors.torch.save_file(weights, old, {"format": "pt"})
    expected = Encodec.create(checkpoint=str(encodec_folder)).fingerprint()
    assert Encodec.from_pretrained(str(old.parent)).fingerprint() == expected


def test_encodec_with_missing_weights_is_refused(encodec_folder, tmp_path):
    file = shutil.copytree(encodec_folder, tmp_path / "part") / "model.safetensors"
    weights = {name: tensor for name, tensor in safetensors.torch.load(file.read_bytes()).items() if "lstm" not in name}
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks the weights .*lstm"):
        Encodec.from_pretrained(str(file.parent))


@pytest.mark.parametrize(
    ("name", "message"),
    [("./nowhere", "does not exist"), (".", "not a folder with a config.json"), ("t5", "type t5")],
)
def test_something_else_in_place_of_encodec_is_named(name, message):
    Path("t5").mkdir()
    Path("t5/config.json").write_text('{"model_type": "t5"}')
    Path("t5/model.safetensors").touch()
    with pytest.raises(UserError, match=f"{message}.*codec=spectral"):
        Encodec.from_pretrained(name)


@pytest.mark.slow
def test_dac_at_its_real_size_agrees_with_transformers(tmp_path):
    from transformers import DacModel

    codec = Dac.from_pretrained(str(save_dac(tmp_path, encoder_hidden_size=64)), codebooks=9)
    assert (codec.sample_rate, codec.hop, codec.codebooks, codec.codebook_size) == (44100, 512, 9, 1024)
    tune = torch.from_numpy(demo.tune("piano", "E", 90, np.random.default_rng(1)))[None, : 20 * 512]
    with torch.no_grad():
        expected = DacModel.from_pretrained(tmp_path)(tune[:, None])
    tokens = codec.encode(tune)
    assert len(tokens.unique()) > 50
    assert torch.equal(tokens, expected.audio_codes)
    torch.testing.assert_close(codec.decode(tokens), expected.audio_values, atol=1e-4, rtol=0)


def test_dac_takes_its_hop_from_its_strides_and_not_from_a_wrong_config(tmp_path):
    save_dac(tmp_path, encoder_hidden_size=2, decoder_hidden_size=16, downsampling_ratios=[2, 4, 5, 8])
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hop_length": 512}))
    codec = Dac.from_pretrained(str(tmp_path), codebooks=2)
    tokens = codec.encode(torch.randn(1, 16 * 320))
    assert (codec.hop, tokens.shape[2], codec.decode(tokens).shape[1]) == (320, 16, 16 * 320)


@pytest.mark.slow
def test_encodec_24khz_agrees_with_its_package_and_trains_a_voice_that_exports(cli, recordings):
    torch.manual_seed(0)
    theirs = PackagedEncodec(1.5).model
    tune = torch.from_numpy(demo.tune("piano", "E", 90, np.random.default_rng(1)))[None, None, : 40 * 320]
    frames = theirs.encoder(tune)[0].T
    for layer in theirs.quantizer.vq.layers[:2]:
        layer.codebook.copy_(frames[torch.randint(40, (1024,))] + 1e-3 * torch.randn(1024, 128))
    torch.save(theirs.state_dict(), "weights.th")
    codec = PackagedEncodec.from_pretrained("weights.th", 1.5)
    tokens = codec.encode(tune[0])
    assert tokens.shape == (1, 2, 40)
    assert len(tokens.unique()) > 10
    torch.testing.assert_close(codec.decode(tokens), theirs(tune)[0])
    chosen = ("codec=encodec_24khz", "compression_model_checkpoint=weights.th", "codec.bandwidth=1.5")
    brief = ("optim.steps=1", "cache.variants=1", "generate.every_steps=0", "datasource.max_dropped=1")
    cli("solver=tts/mini", f"dset={recordings}", "run_dir=run", "datasource.max_duration=0.3", *chosen, *brief)
    cli("export", "run", "export")
    assert torch.equal(audiotrain.load("export").codec.encode(tune[0]), tokens)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("samples", [700, 48_000, 20_003, 16_001])
@torch.no_grad()
def test_encodecs_encoder_gives_the_same_in_pieces_as_whole(monkeypatch, causal, samples):
    from transformers import EncodecConfig, EncodecModel

    monkeypatch.setattr("audiotrain.codec.pretrained.CPU_PIECE_SAMPLES", 2000)
    torch.manual_seed(0)
    shape = {"num_filters": 2, "hidden_size": 8, "num_residual_layers": 3, "upsampling_ratios": [5, 4, 2]}
    codec = Encodec(EncodecModel(EncodecConfig(**shape, use_causal_conv=causal, target_bandwidths=[24.0])).eval())
    sound = torch.randn(3, 1, samples)
    torch.testing.assert_close(codec._encoder_in_pieces(sound), codec.model.encoder(sound), atol=1e-6, rtol=0)
