"""`make bench-gpu`: utilisation in training, and generation beside transformers.

    python benchmarks/gpu.py OUT [DEVICE] [MODEL]

Nothing is downloaded.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache, MusicgenDecoderConfig, MusicgenForCausalLM

import audiotrain
from audiotrain import audio
from audiotrain.checkpoints.conversion import decoder_state
from audiotrain.corpus import demo
from audiotrain.nn.lm import LanguageModel

# Dense bfloat16 FLOP/s. The first name that is part of the device's counts.
RATED_FLOPS = {"H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}

CAPTION = "a piano tune"
CAPTION_TOKENS = 3
SONGS = 4
TUNES_PER_SONG = 6
TRAINING_STEPS = 20

# EnCodec's token shape.
FRAME_RATE = 50
CODEBOOKS = 4
CODEBOOK_SIZE = 2048

GENERATED_FRAMES = 500
GENERATION_ROUNDS = 4  # The first is a warm-up.
GUIDANCE = 3.0
TOP_K = 250


def write_songs(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for number in range(SONGS):
        tunes = [demo.tune("piano", "D", 120, rng) for _ in range(TUNES_PER_SONG)]
        audio.write(folder / f"{number}.wav", np.concatenate(tunes), demo.RATE)
        (folder / f"{number}.txt").write_text(CAPTION)


def train(folder: Path, device: str, model: str, *, compiled: bool) -> audiotrain.Run:
    """Through the real command, with the spectral codec in EnCodec's token shape."""
    run = audiotrain.Run(folder / ("compiled" if compiled else "eager"))
    batch_size = 16 if device == "cuda" else 1
    audiotrain.run(
        "solver=musicgen",
        f"model={model}",
        "codec=spectral",
        f"codec.codebook_size={CODEBOOK_SIZE}",
        "conditioners.description.model=builtin",
        f"dset={folder}/songs",
        f"dataset.batch_size={batch_size}",
        f"dataset.micro_batch_size={batch_size}",
        f"optim.steps={TRAINING_STEPS}",
        "logging.every_steps=1",
        "generate.every_steps=0",
        "valid.every_steps=0",
        f"cache.path={folder}/cache",
        f"run_dir={run.path}",
        f"trainer.accelerator={device}",
        "trainer.devices=1",
        f"compile={compiled}",
    )
    return run


def rated_flops(device: str) -> float | None:
    if device != "cuda":
        return None
    for card, flops in RATED_FLOPS.items():
        if card in torch.cuda.get_device_name():
            return flops
    return None


def training_figures(run: audiotrain.Run, device: str) -> dict[str, float]:
    """The median of each metric over the run's second half, and the model FLOPs utilisation on a known card."""
    records = run.metrics[TRAINING_STEPS // 2 :]
    figures = {}
    for name in records[0]:
        if name != "step":
            figures[name] = statistics.median(record[name] for record in records)
    rated = rated_flops(device)
    if rated:
        achieved = statistics.median(record["flops"] / record["time/step"] for record in records)
        figures["mfu"] = achieved / rated
    return figures


def transformers_decoder(lm: LanguageModel, folder: Path, device: str) -> MusicgenForCausalLM:
    """With our weights and dtype. It goes through `folder`, to be loaded as its users load it."""
    config = MusicgenDecoderConfig(
        hidden_size=lm.config.dim,
        num_hidden_layers=lm.config.num_layers,
        num_attention_heads=lm.config.num_heads,
        ffn_dim=4 * lm.config.dim,
    )
    decoder = MusicgenForCausalLM(config)
    decoder.load_state_dict(decoder_state(lm))
    decoder.save_pretrained(folder)
    dtype = lm.embedding.weight.dtype
    return MusicgenForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa").to(device)


def generate_with_transformers(decoder: MusicgenForCausalLM, text_states: torch.Tensor) -> torch.Tensor:
    """Guided top-k sampling. Its own `generate` does all this and more."""
    start_token = CODEBOOK_SIZE
    tokens = torch.full((CODEBOOKS, 1), start_token, device=text_states.device)
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    delayed_steps = GENERATED_FRAMES + CODEBOOKS - 1
    for _ in range(delayed_steps):
        output = decoder(tokens.repeat(2, 1), encoder_hidden_states=text_states, past_key_values=cache)
        conditional, unconditional = output.logits[:, -1].float().chunk(2)
        top = unconditional.lerp(conditional, GUIDANCE).topk(TOP_K)
        choices = torch.multinomial(top.values.softmax(1), 1)
        tokens = top.indices.gather(1, choices)
    return tokens


def seconds_of(generate: Callable[[], torch.Tensor]) -> float:
    began = time.perf_counter()
    generate().cpu()  # The copy waits for the device.
    return time.perf_counter() - began


@torch.no_grad()
def generation_figures(run: audiotrain.Run, device: str) -> dict[str, float]:
    """Median seconds for guided generation from the same weights, which are bfloat16 on a GPU."""
    model = run.load(device=device, precision="bfloat16" if device == "cuda" else "float32")
    decoder = transformers_decoder(model.lm, run.path / "decoder", device)
    # One row stands for the prompt and one for the null condition.
    text_states = torch.randn(2, CAPTION_TOKENS, model.lm.config.dim, device=device, dtype=decoder.dtype)

    our_seconds = []
    peer_seconds = []
    for _ in range(GENERATION_ROUNDS):
        our_seconds.append(seconds_of(lambda: model.generate_tokens(CAPTION, duration=GENERATED_FRAMES / FRAME_RATE)))
        peer_seconds.append(seconds_of(lambda: generate_with_transformers(decoder, text_states)))
    ours = statistics.median(our_seconds[1:])
    peer = statistics.median(peer_seconds[1:])
    return {"ours": ours, "peer": peer, "ratio": peer / ours}


def main(out: str, device: str = "cuda", model: str = "small") -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("This needs a CUDA device, and torch sees none.")
    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_songs(folder / "songs")
        run = train(folder, device, model, compiled=False)
        results["train"] = training_figures(run, device)
        results["generate"] = generation_figures(run, device)
        if device == "cuda":
            compiled_run = train(folder, device, model, compiled=True)
            results["train_compiled"] = training_figures(compiled_run, device)
    report = json.dumps(results, indent=2)
    Path(out).write_text(report + "\n")
    print(report)


if __name__ == "__main__":
    main(*sys.argv[1:])
