"""The figures that have no peer: starting, sharing the machine, fine-tuning, and our recipe beside MusicGen's."""

import math
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from runner import ENVIRONMENT, Records, Runner, Training, has_a_step, has_timed_steps
from work import PROMPT, WARM_UP_STEPS, Result, Rows

DEMO = ["solver=musicgen/mini", "dset=demo"]
STARTS = 5
CROWDED_STEPS = 40
ALWAYS_SPINNING = {"GOMP_SPINCOUNT": "300000"}  # OpenMP's own default. Setting it turns our sharing off.
CHECKPOINTING = "transformer_lm.checkpointing=true"
FIRST_SOUND_BYTES = 1000  # Past any header.

# For time_to_loss.
LEARNING_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
SEEDS = (1, 2, 3)
MUSICGEN_RECIPE = ["optim.optimizer=adamw", "start_from_codes=false", "transformer_lm.rotary=false"]
VALIDATE_OFTEN = ["valid.every_steps=20", "checkpoint.every_steps=20"]


def final_loss(training: Training) -> float:
    return training.records[-1]["valid/ce"]


def steps_to_reach(records: Records, target_loss: float) -> int:
    """The first step whose validation loss is at most the target, or 0 if there is none."""
    for step, record in enumerate(records, start=1):
        if record.get("valid/ce", math.inf) <= target_loss:
            return step
    return 0


def spread_of(seconds: list[float]) -> Result:
    return {"ours": statistics.median(seconds), "spread": [min(seconds), max(seconds)]}


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def seconds_to_sound(model: Path, text: str, out: str) -> float:
    """Until a pipe has its first samples, or a file is whole."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "audiotrain", "generate", model, "--text", text, "--out", out]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        has_sound = len(process.stdout.read(FIRST_SOUND_BYTES)) == FIRST_SOUND_BYTES
        seconds = time.perf_counter() - began
        if not has_sound and (process.wait() or out == "-"):
            sys.exit(f"generate failed on {model}.")
        process.kill()
    return seconds


class Alone:
    def __init__(self, runner: Runner, rounds: int, voice: str, data: str, loss_steps: int) -> None:
        self.runner = runner
        self.rounds = rounds
        self.voice = voice
        self.data = data
        self.loss_steps = loss_steps

    def first_step(self) -> Rows:
        """From the command to the start of its first step, on a warm cache and with TensorBoard."""
        rows = {}
        for title, overrides in {"first_step": self.runner.musicgen("tiny"), "first_step_demo": DEMO}.items():
            command = [*overrides, "logging.log_tensorboard=true"]
            _, *starts = [self.runner.train(command, until=has_a_step) for _ in range(1 + STARTS)]
            rows[title] = spread_of([start.seconds_to_first_step for start in starts])
        return rows

    def first_sound(self) -> Rows:
        demo = self.runner.trained("demo", DEMO)
        voice = self.runner.trained("voice", ["solver=tts/voice", f"dset={self.voice}"])
        commands = {
            "first_sound": (demo, "flute, D major, 120 bpm", "-"),
            "first_file": (demo, "flute, D major, 120 bpm", str(self.runner.folder / "first.wav")),
            "first_sound_voice": (voice, "Is it raining? Then take a coat.", "-"),
            "first_sound_small": (self.runner.folder / "small", PROMPT, "-"),
        }
        rows = {}
        for title, command in commands.items():
            _, *seconds = [seconds_to_sound(*command) for _ in range(1 + STARTS)]
            rows[title] = spread_of(seconds)
        return rows

    def busy_neighbour(self) -> Rows:
        """The demo's step, alone and beside one busy process, as it is and with threads that always spin."""
        seconds = defaultdict(list)
        for _ in range(2 * self.rounds):
            for company, neighbour in {"idle": nullcontext, "busy": busy_process}.items():
                for threads, variables in {"": {}, "_spinning": ALWAYS_SPINNING}.items():
                    with neighbour():
                        run = self.runner.train(DEMO, lambda records: len(records) >= CROWDED_STEPS, **variables)
                    seconds[company + threads] += [record["time/step"] for record in run.records[WARM_UP_STEPS:]]
        medians = {name: statistics.median(values) for name, values in seconds.items()}
        row = {"ours": medians["busy"], "medians": medians, "times_slower": medians["busy"] / medians["idle"]}
        return {"busy_neighbour": row | {"lost_when_idle": medians["idle"] / medians["idle_spinning"] - 1}}

    def finetune_small(self) -> Rows:
        """A step of a fine-tune at MusicGen small's size, with the defaults for a CPU."""
        base = [f"init_from={self.runner.folder}/small", f"dset={self.runner.folder}/songs"]
        variants = {"lora": ["lora.rank=16"], "lora_checkpointed": ["lora.rank=16", CHECKPOINTING], "full": []}
        self.runner.train([*base, *variants["lora"]], until=has_a_step)  # Warms the cache.
        return {f"finetune_{name}": self._step([*base, *more]) for name, more in variants.items()}

    def _step(self, overrides: list[str]) -> Result:
        run = self.runner.train(overrides, until=has_timed_steps)
        row = spread_of([record["time/step"] for record in run.records[WARM_UP_STEPS:]])
        return row | {"gigabytes": run.gigabytes, "seconds_to_first_step": run.seconds_to_first_step}

    def time_to_loss(self) -> Rows:
        """Our recipe, until it has the final validation loss of MusicGen's at its best learning rate."""
        self.runner.train(self._mini(), until=has_a_step)  # Warms the cache.
        baseline_by_rate = {rate: self._train_baseline(rate, SEEDS[0]) for rate in LEARNING_RATES}
        loss_by_rate = {rate: final_loss(baseline) for rate, baseline in baseline_by_rate.items()}
        best_rate = min(loss_by_rate, key=lambda rate: loss_by_rate[rate])

        our_steps = []
        our_seconds = []
        baseline_seconds = []
        for seed in SEEDS:
            baseline = baseline_by_rate[best_rate] if seed == SEEDS[0] else self._train_baseline(best_rate, seed)
            baseline_seconds.append(baseline.seconds)
            target_loss = final_loss(baseline)
            our_run = self._train_to_loss(target_loss, seed)
            steps = steps_to_reach(our_run.records, target_loss)
            our_steps.append(steps)
            our_seconds.append(our_run.seconds if steps else math.inf)

        row = spread_of(our_seconds)
        row["musicgen_recipe"] = spread_of(baseline_seconds)
        row["final_loss_by_rate"] = loss_by_rate
        row["our_steps"] = our_steps
        return {"time_to_loss": row}

    def _mini(self) -> list[str]:
        return ["solver=musicgen/mini", f"dset={self.data}", f"optim.steps={self.loss_steps}"]

    def _train_baseline(self, learning_rate: float, seed: int) -> Training:
        return self.runner.train([*self._mini(), *MUSICGEN_RECIPE, f"optim.lr={learning_rate}", f"seed={seed}"])

    def _train_to_loss(self, target_loss: float, seed: int) -> Training:
        def has_reached_target(records: Records) -> bool:
            return steps_to_reach(records, target_loss) > 0

        return self.runner.train([*self._mini(), f"seed={seed}", *VALIDATE_OFTEN], until=has_reached_target)
