"""The peers' side, run in their own environment: AudioCraft's solver and model, and transformers' classes."""

import os
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from work import FRAMES, PROMPT, ROWS, SIZES, TIMED_STEPS, WARM_UP_STEPS, lm_inputs, serve, timed

FROM_TRANSFORMERS = {
    "norm1": "self_attn_layer_norm", "norm_cross": "encoder_attn_layer_norm", "norm2": "final_layer_norm",
    "linear1": "fc1", "linear2": "fc2", "self_attn": "self_attn", "cross_attention": "encoder_attn",
}  # fmt: skip


def experiment(folder: Path, size: str) -> Any:
    os.environ |= {
        "USER": "bench",
        "AUDIOCRAFT_DORA_DIR": str(folder / "dora"),
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
    }
    from audiocraft import train

    shape = [
        f"transformer_lm.{key}={value}"
        for key, value in zip(("dim", "num_layers", "num_heads"), SIZES[size], strict=True)
    ]
    data = [f"datasource.{split}={folder}/manifests/train" for split in ("train", "valid", "evaluate", "generate")]
    return train.main.get_xp(
        [
            *(
                "solver=musicgen/musicgen_base_32khz",
                "dset=audio/example",
                *shape,
                *data,
                "device=cpu",
                "autocast=false",
            ),
            *(f"compression_model_checkpoint={folder}/encodec", "conditioners.description.t5.name=t5-small"),
            *("optim.optimizer=adamw", "optim.lr=3e-4", "optim.ema.device=cpu", "logging.log_tensorboard=false"),
            *(f"dataset.batch_size={ROWS[size]}", "dataset.segment_duration=5", "dataset.num_workers=0"),
            "deadlock.use=false",
        ]
    )


def train_steps(folder: Path, size: str) -> dict[str, object]:
    """Whole updates of its solver, from loading the audio to the optimizer's step."""
    xp = experiment(folder, size)
    from audiocraft import train
    from audiocraft.models.encodec import CompressionModel, HFEncodecCompressionModel
    from transformers import EncodecModel

    # It wraps `facebook/encodec_32khz` in just this way, but would take a folder for one of its own checkpoints.
    xp.cfg.compression_model_checkpoint = "//pretrained/encodec"
    CompressionModel.get_pretrained = lambda *_, **__: HFEncodecCompressionModel(
        EncodecModel.from_pretrained(folder / "encodec")
    ).eval()
    with xp.enter():
        solver = train.get_solver(xp.cfg)
        batches, ready = iter(solver.dataloaders["train"]), time.time()
        solver.model.train()
        solver._current_stage = "train"
        seconds = timed(lambda: solver.run_step(0, next(batches), {}), WARM_UP_STEPS + TIMED_STEPS - 1)
        return {"seconds": seconds[-TIMED_STEPS:], "ready": ready}


def transformers_model(folder: Path, size: str) -> Any:
    from transformers import MusicgenForConditionalGeneration

    return MusicgenForConditionalGeneration.from_pretrained(folder / size, attn_implementation={"decoder": "sdpa"})


def audiocraft_model(folder: Path, size: str) -> Any:
    """Its language model, with the weights of the transformers one."""
    config = experiment(folder, size).cfg
    from audiocraft.models.builders import get_lm_model
    from safetensors.torch import load_file

    config.transformer_lm.weight_init = config.transformer_lm.depthwise_init = None
    config.transformer_lm.zero_bias_init = False
    lm, stored, decoder = get_lm_model(config), load_file(folder / size / "model.safetensors"), "decoder.model.decoder"
    state = {}
    for key in lm.state_dict():
        first, *middle, leaf = key.split(".")
        if first == "transformer":
            stem = ".".join([decoder, "layers", middle[1], FROM_TRANSFORMERS[middle[2]], *middle[3:]])
            names = [f"{stem}.{part}_proj.weight" for part in "qkv"] if leaf == "in_proj_weight" else [f"{stem}.{leaf}"]
        else:
            stems = {
                "emb": f"{decoder}.embed_tokens",
                "linears": "decoder.lm_heads",
                "out_norm": f"{decoder}.layer_norm",
            }
            names = [".".join([stems[first], *middle, leaf]) if first in stems else f"enc_to_dec_proj.{leaf}"]
        state[key] = torch.cat([stored[name] for name in names])
    lm.load_state_dict(state)
    return lm


def lm_audiocraft(folder: Path) -> dict[str, object]:
    lm, (tokens, states) = audiocraft_model(folder, "tiny").train(), lm_inputs()
    from audiocraft.solvers.musicgen import MusicGenSolver

    def step() -> None:
        lm.zero_grad()
        output = lm.compute_predictions(tokens, [], {"description": (states, states.any(-1))})
        MusicGenSolver._compute_cross_entropy(None, output.logits, tokens, output.mask)[0].backward()

    return {"seconds": timed(step, 20)}


def lm_transformers(folder: Path) -> dict[str, object]:
    lm, (tokens, states) = transformers_model(folder, "tiny").decoder.train(), lm_inputs()
    labels = torch.stack([torch.nn.functional.pad(tokens[:, k], (k, 3 - k), value=-100) for k in range(4)], 2)

    def step() -> None:
        lm.zero_grad()
        lm(labels=labels, encoder_hidden_states=states, use_cache=False).loss.backward()

    return {"seconds": timed(step, 20)}


@torch.no_grad()
def encode(folder: Path) -> dict[str, object]:
    from transformers import EncodecModel

    model, audio, made = EncodecModel.from_pretrained(folder / "encodec"), torch.load(folder / "audio.pt")[:, None], []
    seconds = timed(lambda: made.append(model.encode(audio).audio_codes[0]), 8)
    return {"seconds": seconds, "tokens": made[-1].flatten().tolist()}


def generate_audiocraft(folder: Path, size: str) -> dict[str, object]:
    lm = audiocraft_model(folder, size).eval()
    from audiocraft.modules.conditioners import ConditioningAttributes

    def make(frames: int) -> None:
        lm.generate(None, [ConditioningAttributes(text={"description": PROMPT})], max_gen_len=frames, cfg_coef=3.0)

    return {"seconds": timed(lambda: make(FRAMES), 3 if size == "tiny" else 1, lambda: make(2))}


def generate_transformers(folder: Path, size: str) -> dict[str, object]:
    from transformers import AutoTokenizer

    model, inputs = (
        transformers_model(folder, size),
        AutoTokenizer.from_pretrained(folder / size)([PROMPT], return_tensors="pt"),
    )
    model.audio_encoder.decode = lambda *_, **__: SimpleNamespace(audio_values=None)  # No side is timed making sound.

    def make(frames: int) -> None:
        model.generate(**inputs, do_sample=True, top_k=250, guidance_scale=3.0, max_new_tokens=frames + 3)

    return {"seconds": timed(lambda: make(FRAMES), 3 if size == "tiny" else 1, lambda: make(4))}


if __name__ == "__main__":
    jobs = (train_steps, lm_audiocraft, lm_transformers, encode, generate_audiocraft, generate_transformers)
    serve({job.__name__: job for job in jobs})
