"""Peak memory of fine-tuning MusicGen small, in full and as a LoRA with activation checkpointing, on a CPU.

    python benchmarks/lora_memory.py MODEL SONGS [SECONDS]

MODEL is facebook/musicgen-small or a folder of that size. The peak is the whole process's, from loading to saving.
"""

import os
import subprocess
import sys
import tempfile

LORA = ["lora.rank=16", "transformer_lm.checkpointing=true"]


def peak_gigabytes(overrides: list[str]) -> float:
    """Of the training command, in its own process and a new run folder."""
    with tempfile.TemporaryDirectory() as run:
        process = subprocess.Popen([sys.executable, "-m", "audiotrain", f"run_dir={run}", *overrides])
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return usage.ru_maxrss / 1e6


def main(model: str, songs: str, seconds: str = "10") -> None:
    fine_tuning = [
        f"init_from={model}",
        f"dset={songs}",
        "dataset.batch_size=1",
        f"dataset.segment_duration={seconds}",
        "optim.steps=2",
        "generate.every_steps=0",
        "valid.every_steps=0",
        "trainer.accelerator=cpu",
    ]
    lora = peak_gigabytes(fine_tuning + LORA)
    full = peak_gigabytes(fine_tuning)
    print(f"full fine-tune {full:.1f} GB, LoRA with checkpointing {lora:.1f} GB: {lora / full:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
