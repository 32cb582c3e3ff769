"""Starting a new tts/voice model from the base voice that ships in the package.

This differs from `init_from`, which keeps a model's codec, speakers and language. Here all of those are the user's own,
so the base limits neither the bandwidth nor the timbre, and only its knowledge of how phones sound is carried over.
"""

from pathlib import Path

import torch

from audiotrain.checkpoints.loading import open_model
from audiotrain.codec.vocoder import Vocoder
from audiotrain.config.settings import Config, starts_from_base_voice
from audiotrain.models.aligned_tts import AlignedTTSModel
from audiotrain.models.base import AudioLM
from audiotrain.models.card import BASE_VOICE
from audiotrain.nn.phones import SEMITONES_IN_A_UNIT
from audiotrain.training.messages import print_section

FOLDER = Path(__file__).parent.parent / "weights/base_voice"
OWN_TENSORS = ("codec.", "lm.codes", "conditioner.tables.", "conditioner.text.traits")


@torch.no_grad()
def initialise(config: Config, model: AudioLM) -> None:
    """Give an untrained model the base voice's weights, if the config asks for them."""
    if not starts_from_base_voice(config):
        if config.task == "voice" and config.speech.base is True:
            print_section("Start", ["from scratch, because the base voice fits only the default size and codec"])
        return
    base = open_model(FOLDER)
    assert isinstance(model, AlignedTTSModel) and isinstance(model.codec, Vocoder)
    assert isinstance(base, AlignedTTSModel) and isinstance(base.codec, Vocoder)

    # The model takes on the base's phones, so that it can say those that the recordings lack.
    encoder, base_encoder = model.conditioner.text, base.conditioner.text
    encoder.grow(base_encoder.tokenizer.symbols)
    weights = base.state_dict()
    rows = [base_encoder.tokenizer.row(symbol) for symbol in encoder.tokenizer.by_row]
    weights["conditioner.text.embedding.weight"] = base_encoder.embedding.weight[rows]

    # A custom class keeps its own initialisation wherever the base has no tensor of the same name and shape.
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if not name.startswith(OWN_TENSORS)}
    shared = {name: tensor for name, tensor in weights.items() if shapes.get(name) == tensor.shape}
    model.load_state_dict(shared, strict=False)

    if {"lm.embedding.weight", "lm.heads.weight"} <= shared.keys():
        ratio = _code_scale(model) / _code_scale(base)
        model.lm.change_basis(model.codec.code_map(base.codec) / ratio, base.codec.code_map(model.codec) * ratio)
    model.conditioner.prosody_head.bias[1] += (model.codec.usual_pitch - base.codec.usual_pitch) / SEMITONES_IN_A_UNIT
    model.sources["initialisation"] = BASE_VOICE
    print_section("Start", ["from the built-in base voice (speech.base=false trains from scratch)"])


def _code_scale(model: AlignedTTSModel) -> torch.Tensor:
    """The factor from the codec's code vectors to the language model's."""
    vectors = model.codec.code_vectors()
    assert vectors is not None
    return model.lm.codes.norm() / (vectors - vectors.mean(1, keepdim=True)).norm()
