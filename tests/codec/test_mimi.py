"""Mimi with its published weights."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SPEECH, make_speech

import audiotrain
from audiotrain import UserError, audio
from audiotrain.codec.base import decode_stream
from audiotrain.codec.pretrained import Mimi

pytestmark = pytest.mark.slow  # The weights are a download.

RATE = 24000
HOP = 1920


@pytest.fixture(scope="module")
def mimi():
    return Mimi.from_pretrained("kyutai/mimi")


@pytest.fixture
def speech(data):
    return torch.from_numpy(audio.read(data / "asterisk-en/audio/demo-instruct.flac", RATE))[None]


def test_tokens_depend_on_neither_a_neighbour_nor_what_follows(mimi, speech):
    rows = speech[:, : 24 * HOP].view(2, -1)
    together = mimi.encode(rows)
    assert together.shape == (2, 8, 12)
    assert torch.equal(together[:1], mimi.encode(rows[:1]))
    assert torch.equal(together[:1, :, :8], mimi.encode(rows[:1, : 8 * HOP]))


def test_a_frames_code_vectors_add_up_to_what_the_decoder_is_given(mimi):
    tokens = torch.arange(100, 900, 100)
    summed = mimi.code_vectors()[torch.arange(8), tokens].sum(0)
    torch.testing.assert_close(summed, mimi.model.quantizer.decode(tokens[None, :, None])[0, :, 0])


def test_a_stream_has_no_seams(mimi, speech):
    tokens = mimi.encode(speech[:, : 25 * HOP])
    chunks = [samples for _, samples in decode_stream(mimi, tokens[0].split(1, 1), frames=12)]
    assert len(chunks) == 2
    np.testing.assert_allclose(np.concatenate(chunks), mimi.decode(tokens)[0], atol=1e-4)


def test_weights_that_are_loaded_after_a_first_use_take_effect(mimi):
    rebuilt = Mimi(**mimi.settings() | {"num_hidden_layers": 1, "num_filters": 2})
    assert not rebuilt.code_vectors().any()
    rebuilt.model.quantizer.load_state_dict(mimi.model.quantizer.state_dict())
    assert torch.equal(rebuilt.code_vectors(), mimi.code_vectors())


def test_the_number_of_codebooks_is_chosen(mimi):
    fewer = Mimi(1, mimi.model)
    assert fewer.decode(fewer.encode(torch.zeros(1, HOP))).shape == (1, HOP)
    assert fewer.code_vectors().shape == (1, 2048, 512)
    for codebooks in (0, 33, 2.5, "8"):
        with pytest.raises(UserError, match=r"codec\.codebooks must be from 1 to 32"):
            Mimi(codebooks, mimi.model)


def test_a_run_resumes_and_its_export_speaks_offline_under_mimis_licence(mimi, cli, monkeypatch):
    settings = [setting for setting in SPEECH if not setting.startswith(("codec", "cache"))]
    settings += ["codec=mimi", "codec.codebooks=2", "cache.variants=1", f"dset={make_speech(Path('beeps'), 4)}"]
    cli(*settings, "run_dir=run", "optim.steps=1")
    monkeypatch.setattr("audiotrain.codec.pretrained.load_pretrained", None)  # From here on, all comes from the run.
    assert "step 1" in cli(*settings, "run_dir=run", "optim.steps=2")
    cli("export", "run", "out")
    shutil.rmtree("run")
    exported = audiotrain.load("out")
    tokens = exported.generate_tokens("ab", seed=0)
    np.testing.assert_allclose(exported.to_audio(tokens), mimi.decode(tokens[None])[0], atol=1e-4)
    assert "`kyutai/mimi`. Licence: CC BY 4.0" in Path("out/README.md").read_text()
    shutil.rmtree("out")  # pytest keeps its folders, and this one is large.
