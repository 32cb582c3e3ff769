"""What keeps a model from being written as a MusicGen, for any library."""

from audiotrain.codec.encodec import Encodec
from audiotrain.models.base import AudioLM
from audiotrain.models.melody import melody_of
from audiotrain.nn.patterns import DelayPattern
from audiotrain.nn.text_encoders import T5Encoder
from audiotrain.utils import registry
from audiotrain.utils.errors import UserError


def musicgen_obstacles(model: AudioLM) -> list[str]:
    """What MusicGen lacks of this model, each with the setting behind it."""
    lm = model.lm
    obstacles = custom_part_obstacles(model)
    melody = melody_of(model.conditioner)
    # By exact type, because a plug-in's subclass would be written as its base.
    if type(model.codec) is not Encodec:
        obstacles.append(f"its codec is {model.codec.kind}, not codec=encodec_32khz")
    if type(model.conditioner.text) is not T5Encoder:
        obstacles.append("its text encoder is not conditioners.description.model=t5")
    if model.labels:
        obstacles.append(
            f"it has learned labels ({', '.join(model.labels)}), which conditioners.labels.names=[] avoids"
        )
    if melody and melody.fuse_method != "prefix":
        obstacles.append(
            "its melody is added to each frame, as it is not with init_from=facebook/musicgen-melody, "
            "or from scratch with conditioners.melody.place=prefix"
        )
    if lm.config.rotary:
        obstacles.append("it has transformer_lm.rotary=true")
    if lm.end_token:
        obstacles.append("it has speech.end_token=true")
    usual = DelayPattern.staggered(lm.codebooks, model.channels)
    if lm.delay_pattern != usual:
        obstacles.append(f"its delays are {list(lm.delay_pattern.delays)}, not {list(usual.delays)}")
    return obstacles


def custom_part_obstacles(model: AudioLM) -> list[str]:
    """The parts that no other library has the code for."""
    classes = model.custom_parts()
    own = ("description",) if model.family == "parler" else ("melody",)
    named = model.conditioner.named
    classes |= {f"conditioners.{name}": encoder.built_class for name, encoder in named.items() if name not in own}
    return [f"its {key} is {registry.display_name(cls)}" for key, cls in classes.items()]


def refuse_obstacles(architecture: str, obstacles: list[str]) -> None:
    if obstacles:
        raise UserError(f"{architecture} cannot express this model: {'; '.join(obstacles)}. Use --format audiotrain.")
