"""`make bench`: audiotrain beside AudioCraft and transformers. docs/performance.md has the method.

The sides take turns, with the same threads and allocator settings. A machine's speed drifts, so turns are short.
"""

import argparse
import json
import math
import shutil
import statistics
import tempfile
from pathlib import Path

from runner import Records, Runner, Training, seconds_in_steps
from work import SEGMENT_SECONDS, SIZES, TIMED_STEPS, WARM_UP_STEPS, Result

# Each is a method of `Bench`.
BENCHMARKS = ["lm_tiny", "generate_tiny", "generate_small", "job_tiny", "step_small", "time_to_loss"]

PASSES = 20  # Over the music, in job_tiny.

# For time_to_loss.
LEARNING_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
SEEDS = (1, 2, 3)
MUSICGEN_RECIPE = ["optim.optimizer=adamw", "start_from_codes=false", "transformer_lm.rotary=false"]
VALIDATE_OFTEN = ["valid.every_steps=20", "checkpoint.every_steps=20"]

Rows = dict[str, Result]  # Of the report, by title.


def compare(our_seconds: list[float], seconds_by_peer: dict[str, list[float]]) -> Result:
    """Medians in seconds, against the faster peer."""
    fastest = min(seconds_by_peer, key=lambda name: statistics.median(seconds_by_peer[name]))
    peer_seconds = seconds_by_peer[fastest]
    ours = statistics.median(our_seconds)
    peer = statistics.median(peer_seconds)
    return {
        "ours": ours,
        "peer": peer,
        "ratio": peer / ours,
        "against": fastest,
        "spread": {
            "ours": [min(our_seconds), max(our_seconds)],
            "peer": [min(peer_seconds), max(peer_seconds)],
        },
    }


def step_parts(records: Records) -> dict[str, float]:
    """The median time of each part of a step, and its FLOPs."""
    names = [name for name in records[0] if name.startswith("time/") or name == "flops"]
    return {name: statistics.median(record[name] for record in records) for name in names}


def model_flops_per_second(record: dict[str, float]) -> float:
    return record["flops"] / (record["time/forward"] + record["time/backward"])


def has_a_step(records: Records) -> bool:
    return len(records) >= 1


def has_timed_steps(records: Records) -> bool:
    return len(records) >= WARM_UP_STEPS + TIMED_STEPS


def final_loss(training: Training) -> float:
    return training.records[-1]["valid/ce"]


def steps_to_reach(records: Records, target_loss: float) -> int:
    """The first step whose validation loss is at most the target, or 0 if there is none."""
    for step, record in enumerate(records, start=1):
        if record.get("valid/ce", math.inf) <= target_loss:
            return step
    return 0


class Bench:
    def __init__(self, runner: Runner, data: str, rounds: int, loss_steps: int) -> None:
        self.runner = runner
        self.data = data
        self.rounds = rounds
        self.loss_steps = loss_steps
        prepared = runner.folder / "prepared.json"
        if not prepared.exists():
            result = runner.run_alone("audiotrain", ["prepare", data])
            prepared.write_text(json.dumps(result))
        self.seconds_of_music = json.loads(prepared.read_text())["seconds_of_music"]

    def lm_tiny(self) -> Rows:
        """The language model's forward and backward."""
        jobs = {
            "audiotrain": ["lm"],
            "audiocraft": ["lm_audiocraft"],
            "transformers": ["lm_transformers"],
        }
        seconds = self.runner.take_turns(jobs, self.rounds)
        ours = seconds.pop("audiotrain")
        return {"lm_tiny": compare(ours, seconds)}

    def generate_tiny(self) -> Rows:
        jobs = {
            "audiotrain": ["generate", "tiny"],
            "audiocraft": ["generate_audiocraft", "tiny"],
            "transformers": ["generate_transformers", "tiny"],
        }
        seconds = self.runner.take_turns(jobs, self.rounds)
        ours = seconds.pop("audiotrain")
        return {"generate_tiny": compare(ours, seconds)}

    def generate_small(self) -> Rows:
        jobs = {
            "audiotrain": ["generate", "small"],
            "audiotrain_int8": ["generate", "small", "int8"],
            "audiocraft": ["generate_audiocraft", "small"],
            "transformers": ["generate_transformers", "small"],
        }
        seconds = self.runner.take_turns(jobs, self.rounds)
        float32 = seconds.pop("audiotrain")
        int8 = seconds.pop("audiotrain_int8")
        return {"generate_small": compare(float32, seconds), "generate_small_int8": compare(int8, seconds)}

    def job_tiny(self) -> Rows:
        """A whole job, from an empty cache."""
        seconds_per_batch = SIZES["tiny"].batch_size * SEGMENT_SECONDS
        steps = PASSES * self.seconds_of_music // seconds_per_batch
        our_runs = []
        peer_runs = []
        for _ in range(self.rounds):
            shutil.rmtree(self.runner.cache, ignore_errors=True)
            our_runs.append(self.runner.train([*self._musicgen("tiny"), f"optim.steps={steps}"]))
            peer_runs.append(self.runner.run_alone("audiocraft", ["train_steps", "tiny"]))
        warm_start = self.runner.train(self._musicgen("tiny"), until=has_a_step)

        # AudioCraft's job is multiplied out, from its start-up and each steady step.
        peer_seconds = []
        for peer_run in peer_runs:
            start_up = peer_run["ready"] - peer_run["began"]
            peer_seconds += [start_up + steps * step_seconds for step_seconds in peer_run["seconds"]]

        row = compare([run.seconds for run in our_runs], {"audiocraft": peer_seconds})
        row["steps"] = steps
        row["parts"] = step_parts([record for run in our_runs for record in run.records])
        row["outside_steps"] = statistics.median(run.seconds - seconds_in_steps(run.records) for run in our_runs)
        row["gigabytes"] = {"ours": our_runs[-1].gigabytes, "peer": peer_runs[-1]["gigabytes"]}
        row["seconds_to_first_step"] = warm_start.seconds_to_first_step
        return {"job_tiny": row}

    def step_small(self) -> Rows:
        """A whole update, from a warm cache."""
        self.runner.train(self._musicgen("tiny"), until=has_a_step)  # Warms the cache.
        # The peer's timed step leaves out the weight average, which both update every tenth step.
        overrides = [*self._musicgen("small"), "optim.ema.use=false"]
        records = []
        peer_seconds = []
        for _ in range(self.rounds):
            our_run = self.runner.train(overrides, until=has_timed_steps)
            records += our_run.records[WARM_UP_STEPS:]
            peer_run = self.runner.run_alone("audiocraft", ["train_steps", "small"])
            peer_seconds += peer_run["seconds"]
        peak = self.runner.run_alone("audiotrain", ["peak"])["flops"]

        row = compare([record["time/step"] for record in records], {"audiocraft": peer_seconds})
        row["parts"] = step_parts(records)
        row["matmul_peak"] = peak
        row["share_of_peak"] = statistics.median(model_flops_per_second(record) for record in records) / peak
        row["gigabytes"] = {"ours": our_run.gigabytes, "peer": peer_run["gigabytes"]}
        row["seconds_to_first_step"] = our_run.seconds_to_first_step
        return {"step_small": row}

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
        losses = self.runner.run_alone("audiotrain", ["losses", str(self.runner.run_dir)])

        row = compare(our_seconds, {"MusicGen's recipe": baseline_seconds})
        row["final_loss_by_rate"] = loss_by_rate
        row["our_steps"] = our_steps
        row["loss_by_precision"] = {"float32": losses["float32"], "int8": losses["int8"]}
        return {"time_to_loss": row}

    def _musicgen(self, size: str) -> list[str]:
        """The overrides for the work that AudioCraft is given."""
        folder = self.runner.folder
        return [
            "solver=musicgen",
            f"model={size}",
            f"dset={folder}/songs",
            f"compression_model_checkpoint={folder}/encodec",
            "conditioners.description.t5.name=t5-small",
            f"dataset.batch_size={SIZES[size].batch_size}",
            f"dataset.segment_duration={SEGMENT_SECONDS}",
        ]

    def _mini(self) -> list[str]:
        return ["solver=musicgen/mini", f"dset={self.data}", f"optim.steps={self.loss_steps}"]

    def _train_baseline(self, learning_rate: float, seed: int) -> Training:
        return self.runner.train([*self._mini(), *MUSICGEN_RECIPE, f"optim.lr={learning_rate}", f"seed={seed}"])

    def _train_to_loss(self, target_loss: float, seed: int) -> Training:
        def has_reached_target(records: Records) -> bool:
            return steps_to_reach(records, target_loss) > 0

        return self.runner.train([*self._mini(), f"seed={seed}", *VALIDATE_OFTEN], until=has_reached_target)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", required=True, help="a folder of real songs")
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--loss-steps", type=int, default=600, help="the length of both recipes in time_to_loss")
    parser.add_argument("--keep", type=Path, help="a folder to keep the prepared models in, for another time")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    report: Rows = {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        runner = Runner(folder.absolute(), args.peers.absolute())
        bench = Bench(runner, args.data, args.rounds, args.loss_steps)
        for name in args.only:
            benchmark = getattr(bench, name)
            for title, row in benchmark().items():
                report[title] = row
                print(f"{title:22}{row['ours']:9.3f} s{row['peer']:10.3f} s{row['ratio']:7.2f} x", flush=True)
            args.out.write_text(json.dumps(report, indent=2) + "\n")  # After each, in case a later one fails.


if __name__ == "__main__":
    main()
