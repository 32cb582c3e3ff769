"""What a run's folder holds, by name."""

import re
from pathlib import Path

CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.jsonl"
DATA_FILE = "data.json"
PROBLEMS_FILE = "problems.txt"
TRACE_FILE = "trace.json"
REPORT_FILE = "report.html"
LOCK_FILE = ".lock"
ID_FILE = ".id"
BASE_FILE = "base.safetensors"  # In a LoRA run's folder: the frozen weights, which its checkpoints leave out.

CHECKPOINTS = "checkpoints"
CLIP_LISTS = "clip_lists"
EVALUATIONS = "evaluations"
LABELS = "labels"
REFERENCES = "references"
SAMPLES = "samples"
SUPERSEDED = "superseded"
TENSORBOARD = "tensorboard"


def step_name(step: int) -> str:
    return f"step_{step:06d}"


def step_of(path: Path) -> int:
    """The step in the name of a checkpoint, an evaluation or a folder of samples."""
    return int(re.findall(r"step_(\d+)", path.name)[0])
