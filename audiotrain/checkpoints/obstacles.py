"""What keeps a model from being written as a MusicGen, for any library."""

from audiotrain.codec.encodec import Encodec
from audiotrain.models.base import AudioLM
from audiotrain.models.melody_composer import MelodyModel
from audiotrain.nn.conditioners.t5 import T5Encoder
from audiotrain.nn.delay import DelayPattern
from audiotrain.utils.errors import UserError


def musicgen_obstacles(bundle: AudioLM) -> list[str]:
    """What MusicGen lacks of this model, each with the setting behind it."""
    lm = bundle.lm
    obstacles = []
    # By exact type, because a plug-in's subclass would be written as its base.
    if type(bundle.codec) is not Encodec:
        obstacles.append(f"its codec is {bundle.codec.kind}, not codec=encodec_32khz")
    if type(bundle.conditioner.text) is not T5Encoder:
        obstacles.append("its text encoder is not conditioners.description.model=t5")
    if bundle.labels:
        obstacles.append(
            f"it has learned labels ({', '.join(bundle.labels)}), which conditioners.labels.names=[] avoids"
        )
    if isinstance(bundle, MelodyModel) and bundle.conditioner.place != "prefix":
        obstacles.append(
            "its tune is added to each frame, as it is not with init_from=facebook/musicgen-melody, "
            "or from scratch with conditioners.melody.place=prefix"
        )
    if lm.config.rotary:
        obstacles.append("it has transformer_lm.rotary=true")
    if lm.end_token:
        obstacles.append("it has speech.end_token=true")
    usual = DelayPattern.staggered(lm.codebooks, bundle.channels)
    if lm.delay_pattern != usual:
        obstacles.append(f"its delays are {list(lm.delay_pattern.delays)}, not {list(usual.delays)}")
    return obstacles


def refuse_obstacles(library: str, obstacles: list[str]) -> None:
    if obstacles:
        raise UserError(
            f"The MusicGen of {library} cannot express this model: {'; '.join(obstacles)}. Use --format audiotrain."
        )
