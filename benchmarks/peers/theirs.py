"""The peers' side, run in their own environment: AudioCraft's solver and model, transformers' classes and Piper.

AudioCraft reads environment variables as it is imported, so every import of it comes after a call of `experiment`.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from work import (
    CODEBOOKS,
    CODEC_RECIPE,
    FRAMES,
    GUIDANCE,
    LM_REPEATS,
    MAGNET,
    MAGNET_FRAMES,
    PROMPT,
    SEGMENT_SECONDS,
    SIZES,
    TIMED_STEPS,
    TOP_K,
    WARM_UP_STEPS,
    Result,
    lm_inputs,
    serve,
    timed,
    timed_speech,
)

MAX_DELAY = CODEBOOKS - 1
IGNORED_LABEL = -100
PIPER_VOICES = "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

# AudioCraft's names for modules, and transformers'.
DECODER = "decoder.model.decoder"
MODULE_NAMES = {
    "emb": f"{DECODER}.embed_tokens",
    "linears": "decoder.lm_heads",
    "out_norm": f"{DECODER}.layer_norm",
}
LAYER_MODULE_NAMES = {
    "norm1": "self_attn_layer_norm",
    "self_attn": "self_attn",
    "norm_cross": "encoder_attn_layer_norm",
    "cross_attention": "encoder_attn",
    "norm2": "final_layer_norm",
    "linear1": "fc1",
    "linear2": "fc2",
}


def masked_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, p: float) -> torch.Tensor:
    """AudioCraft's MAGNeT fuses attention only through xformers, which needs a GPU. So it gets torch's fused kernel."""
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*by_head, mask, dropout_p=p).transpose(1, 2)


def experiment(folder: Path, *recipe: str) -> Any:
    """One of AudioCraft's recipes on a CPU, as a Dora experiment."""
    os.environ["USER"] = "bench"
    os.environ["AUDIOCRAFT_DORA_DIR"] = str(folder / "dora")
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    import xformers.ops
    from audiocraft import train

    xformers.ops.memory_efficient_attention = masked_attention
    overrides = [
        "dset=audio/example",
        *(f"datasource.{split}={folder}/manifests/train" for split in ("train", "valid", "evaluate", "generate")),
        "device=cpu",
        "autocast=false",
        "optim.ema.device=cpu",
        "logging.log_tensorboard=false",
        "deadlock.use=false",
    ]
    last_by_key = {override.partition("=")[0]: override for override in [*overrides, *recipe]}
    return train.main.get_xp(list(last_by_key.values()))


def musicgen(folder: Path, size: str, *more: str) -> Any:
    shape = SIZES[size]
    return experiment(
        folder,
        "solver=musicgen/musicgen_base_32khz",
        f"transformer_lm.dim={shape.dim}",
        f"transformer_lm.num_layers={shape.layers}",
        f"transformer_lm.num_heads={shape.heads}",
        f"compression_model_checkpoint={folder}/encodec",
        "conditioners.description.t5.name=t5-small",
        "optim.optimizer=adamw",
        "optim.lr=3e-4",
        f"dataset.batch_size={shape.batch_size}",
        f"dataset.segment_duration={SEGMENT_SECONDS}",
        *more,
    )


def musicgen_with_codec(folder: Path, size: str, *overrides: str) -> Any:
    xp = musicgen(folder, size, *overrides)
    from audiocraft.models.encodec import CompressionModel, HFEncodecCompressionModel
    from transformers import EncodecModel

    def load_encodec(*args: Any, **kwargs: Any) -> Any:
        encodec = EncodecModel.from_pretrained(folder / "encodec")
        return HFEncodecCompressionModel(encodec).eval()

    # It wraps `facebook/encodec_32khz` in just this way, but would take a folder for one of its own checkpoints.
    xp.cfg.compression_model_checkpoint = "//pretrained/encodec"
    CompressionModel.get_pretrained = load_encodec
    return xp


@contextmanager
def training_step(xp: Any) -> Iterator[Callable[[], None]]:
    """A whole update of AudioCraft's solver, from loading the audio to the weight average, as its own loop makes it."""
    from audiocraft import train

    with xp.enter():
        solver = train.get_solver(xp.cfg)
        assert (solver.ema is not None) == xp.cfg.optim.ema.use
        batches = enumerate(solver.dataloaders["train"])
        solver.model.train()
        solver._current_stage = "train"
        solver.rng = torch.Generator()  # The compression solver makes this at the start of each epoch.

        def step() -> None:
            number, batch = next(batches)
            solver.run_step(number, batch, {})
            if solver.ema is not None and (number + 1) % xp.cfg.optim.ema.updates == 0:
                solver.ema.step()

        yield step


def timed_steps(xp: Any) -> Result:
    with training_step(xp) as step:
        seconds = timed(step, WARM_UP_STEPS + TIMED_STEPS - 1)  # It makes the first warm-up step itself.
    return {"seconds": seconds[-TIMED_STEPS:]}


def train_steps(folder: Path, size: str, workers: str, *more: str) -> Result:
    overrides = [f"dataset.num_workers={workers}", "optim.ema.use=false", *more]
    return timed_steps(musicgen_with_codec(folder, size, *overrides))


def codec_steps(folder: Path) -> Result:
    """It is spared its losses of weight 0, which we compute only in validation."""
    xp = experiment(folder, *CODEC_RECIPE, "dataset.num_workers=0")
    xp.cfg.losses = {name: weight for name, weight in xp.cfg.losses.items() if weight}
    return timed_steps(xp)


def train_job(folder: Path, steps: str, workers: str) -> Result:
    """It is spared the checkpoint that our job ends with."""
    with training_step(musicgen_with_codec(folder, "tiny", f"dataset.num_workers={workers}")) as step:
        for _ in range(int(steps)):
            step()
        return {"ended": time.time()}


def speak(folder: Path) -> Result:
    import numpy as np
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    voice = PiperVoice.load(*(hf_hub_download(PIPER_VOICES, PIPER_VOICE + ending) for ending in ("", ".json")))

    def say(text: str) -> np.ndarray:
        return np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text)])

    return timed_speech(say, voice.config.sample_rate, folder / "piper.pt")


def transformers_model(folder: Path, size: str) -> Any:
    from transformers import MusicgenForConditionalGeneration

    return MusicgenForConditionalGeneration.from_pretrained(folder / size, attn_implementation={"decoder": "sdpa"})


def transformers_names(audiocraft_name: str) -> list[str]:
    """The weights of transformers' model that, joined, make one of AudioCraft's."""
    module, *path, parameter = audiocraft_name.split(".")
    if module in MODULE_NAMES:
        return [".".join([MODULE_NAMES[module], *path, parameter])]
    if module != "transformer":  # All that remains is the projection of the text states.
        return [f"enc_to_dec_proj.{parameter}"]

    _, layer, layer_module, *submodules = path
    prefix = ".".join([DECODER, "layers", layer, LAYER_MODULE_NAMES[layer_module], *submodules])
    if parameter == "in_proj_weight":
        return [f"{prefix}.q_proj.weight", f"{prefix}.k_proj.weight", f"{prefix}.v_proj.weight"]
    return [f"{prefix}.{parameter}"]


def audiocraft_model(folder: Path, size: str) -> Any:
    """AudioCraft's language model, with the weights of the transformers one."""
    config = musicgen(folder, size).cfg
    from audiocraft.models.builders import get_lm_model
    from safetensors.torch import load_file

    # Every weight is about to be replaced.
    config.transformer_lm.weight_init = None
    config.transformer_lm.depthwise_init = None
    config.transformer_lm.zero_bias_init = False
    lm = get_lm_model(config)

    stored = load_file(folder / size / "model.safetensors")
    state = {}
    for name in lm.state_dict():
        state[name] = torch.cat([stored[part] for part in transformers_names(name)])
    lm.load_state_dict(state)
    return lm


def lm_audiocraft(folder: Path) -> Result:
    lm = audiocraft_model(folder, "tiny").train()
    tokens, states = lm_inputs()
    from audiocraft.solvers.musicgen import MusicGenSolver

    def step() -> None:
        lm.zero_grad()
        mask = states.any(-1)
        output = lm.compute_predictions(tokens, [], {"description": (states, mask)})
        # The method uses nothing of a solver, so None stands in for one.
        loss, _ = MusicGenSolver._compute_cross_entropy(None, output.logits, tokens, output.mask)
        loss.backward()

    return {"seconds": timed(step, LM_REPEATS)}


def delayed_labels(tokens: torch.Tensor) -> torch.Tensor:
    """From [B, K, T] to [B, T + K - 1, K], with codebook k delayed by k steps."""
    columns = []
    for codebook in range(CODEBOOKS):
        padding = (codebook, MAX_DELAY - codebook)
        columns.append(torch.nn.functional.pad(tokens[:, codebook], padding, value=IGNORED_LABEL))
    return torch.stack(columns, dim=2)


def lm_transformers(folder: Path) -> Result:
    lm = transformers_model(folder, "tiny").decoder.train()
    tokens, states = lm_inputs()
    labels = delayed_labels(tokens)

    def step() -> None:
        lm.zero_grad()
        lm(labels=labels, encoder_hidden_states=states, use_cache=False).loss.backward()

    return {"seconds": timed(step, LM_REPEATS)}


def generate_audiocraft(folder: Path, size: str) -> Result:
    lm = audiocraft_model(folder, size).eval()
    from audiocraft.modules.conditioners import ConditioningAttributes

    def sample(frames: int) -> None:
        conditions = [ConditioningAttributes(text={"description": PROMPT})]
        lm.generate(None, conditions, max_gen_len=frames, cfg_coef=GUIDANCE)

    seconds = timed(lambda: sample(FRAMES), SIZES[size].generation_repeats, warm_up=lambda: sample(2))
    return {"seconds": seconds}


def magnet(folder: Path) -> Result:
    xp = musicgen(folder, "tiny", MAGNET)
    from audiocraft.models.builders import get_lm_model
    from audiocraft.modules.conditioners import ConditioningAttributes
    from audiocraft.modules.transformer import set_efficient_attention_backend

    set_efficient_attention_backend("xformers")
    xp.cfg.transformer_lm.segment_duration = MAGNET_FRAMES
    xp.cfg.transformer_lm.compression_model_framerate = 1  # The two only multiply, to the length of its masks.
    xp.cfg.transformer_lm.span_len = xp.cfg.masking.span_len
    lm = get_lm_model(xp.cfg).eval()
    conditions = [ConditioningAttributes(text={"description": PROMPT})]
    options = {"max_gen_len": MAGNET_FRAMES, "temp": 3.0, "top_k": 0, "top_p": 0.9}
    return {"seconds": timed(lambda: lm.generate(None, conditions, **options), repeats=1)}


def generate_transformers(folder: Path, size: str, dtype: str = "float32") -> Result:
    """qint8 is torch's dynamic quantisation, which also rounds each layer's inputs."""
    from transformers import AutoTokenizer

    model = transformers_model(folder, size)
    if dtype == "qint8":
        torch.ao.quantization.quantize_dynamic(model.decoder, {torch.nn.Linear}, torch.qint8, inplace=True)
    else:
        model.to(getattr(torch, dtype))
    tokenizer = AutoTokenizer.from_pretrained(folder / size)
    inputs = tokenizer([PROMPT], return_tensors="pt")

    def skip_decoding(*args: Any, **kwargs: Any) -> SimpleNamespace:
        return SimpleNamespace(audio_values=None)

    model.audio_encoder.decode = skip_decoding  # No side is timed making sound.

    def sample(frames: int) -> None:
        steps = frames + MAX_DELAY
        model.generate(**inputs, do_sample=True, top_k=TOP_K, guidance_scale=GUIDANCE, max_new_tokens=steps)

    seconds = timed(lambda: sample(FRAMES), SIZES[size].generation_repeats, warm_up=lambda: sample(4))
    return {"seconds": seconds}


if __name__ == "__main__":
    training = [train_steps, codec_steps, train_job, lm_audiocraft, lm_transformers]
    serve([*training, speak, generate_audiocraft, generate_transformers, magnet])
