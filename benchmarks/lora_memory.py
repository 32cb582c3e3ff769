"""Peak memory of fine-tuning MusicGen small, in full and as a LoRA with activation checkpointing, on a CPU.

    python benchmarks/lora_memory.py MODEL SONGS [SECONDS]

MODEL is facebook/musicgen-small or a folder of that size. The peak is the whole process's, from loading to saving.
"""

import os
import subprocess
import sys
import tempfile


def peak(model: str, songs: str, seconds: str, *overrides: str) -> float:
    with tempfile.TemporaryDirectory() as run:
        batch = (
            "dataset.batch_size=1",
            f"dataset.segment_duration={seconds}",
            "optim.steps=2",
            "trainer.accelerator=cpu",
        )
        settings = (
            f"init_from={model}",
            f"dset={songs}",
            f"run_dir={run}",
            "generate.every_steps=0",
            "valid.every_steps=0",
        )
        process = subprocess.Popen([sys.executable, "-m", "audiotrain", *settings, *batch, *overrides])
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return usage.ru_maxrss / 1e6


def main(model: str, songs: str, seconds: str = "10") -> None:
    lora = peak(model, songs, seconds, "lora.rank=16", "transformer_lm.checkpointing=true")
    full = peak(model, songs, seconds)
    print(f"full fine-tune {full:.1f} GB, LoRA with checkpointing {lora:.1f} GB: {lora / full:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
