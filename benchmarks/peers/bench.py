"""`make bench`: audiotrain beside AudioCraft and transformers. docs/performance.md has the method.

The sides take turns, with the same threads and allocator settings. A machine's speed drifts, so turns are short.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from work import READY, ROWS, TIMED_STEPS, WARM_UP_STEPS

HERE = Path(__file__).parent
ENV = os.environ | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36), "CUDA_VISIBLE_DEVICES": ""}
PASSES, RATES, SEEDS = 20, (3e-4, 1e-3, 3e-3, 1e-2), (1, 2, 3)
QUIET = ("logging.every_steps=1", "logging.log_tensorboard=false", "generate.every_steps=0")
MUSICGEN_RECIPE = ("optim.optimizer=adamw", "start_from_codes=false", "transformer_lm.rotary=false")

Records = list[dict[str, float]]


def compared(ours: list[float], peers: dict[str, list[float]], **more: Any) -> dict[str, Any]:
    """Medians in seconds, against the faster peer."""
    medians = {name: statistics.median(seconds) for name, seconds in peers.items()}
    against, own = min(medians, key=medians.__getitem__), statistics.median(ours)
    spread = {"ours": [min(ours), max(ours)], "peer": [min(peers[against]), max(peers[against])]}
    ratio = medians[against] / own
    return {"ours": own, "peer": medians[against], "ratio": ratio, "against": against, "spread": spread, **more}


def step_parts(records: Records) -> dict[str, float]:
    names = [name for name in records[0] if name.startswith("time/") or name == "flops"]
    return {name: statistics.median(record[name] for record in records) for name in names}


class Bench:
    def __init__(self, folder: Path, peers: Path, data: str, rounds: int, loss_steps: int) -> None:
        self.folder, self.peers, self.data, self.rounds = folder, peers, data, rounds
        self.loss_steps = loss_steps
        if not (folder / "prepared.json").exists():
            (folder / "prepared.json").write_text(json.dumps(self.side("audiotrain", "prepare", data)))

    def turns(self, who: str, *job: str) -> Iterator[dict[str, Any] | None]:
        """One side's process, which pauses before each timing. Its result comes last."""
        ours, theirs = [sys.executable, HERE / "ours.py"], [self.peers / "bin/python", HERE / "theirs.py"]
        command, began = [*(ours if who.startswith("audiotrain") else theirs), self.folder, *job], time.time()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(command, env=ENV, stderr=errors, **pipes) as process,
        ):
            for line in process.stdout:
                if line.strip() == READY:
                    yield None
                    print(file=process.stdin, flush=True)
            if process.wait():
                errors.seek(0)
                sys.exit(f"{who} failed at {job}:\n{errors.read()[-3000:]}")
        yield json.loads(line) | {"began": began}

    def side(self, who: str, *job: str) -> dict[str, Any]:
        return next(filter(None, self.turns(who, *job)))

    def alternate(self, **jobs: tuple[str, ...]) -> tuple[dict[str, list[float]], dict[str, Any]]:
        """Each side's seconds, and its last result."""
        seconds = defaultdict(list)
        for _ in range(self.rounds):
            *_, results = zip(*(self.turns(who, *job) for who, job in jobs.items()), strict=True)
            for who, result in zip(jobs, results, strict=True):
                seconds[who] += result["seconds"]
        return seconds, dict(zip(jobs, results, strict=True))

    def train(self, *overrides: str, until: Callable[[Records], bool] = lambda records: False) -> dict[str, Any]:
        """The real command, to its end or until its metrics say enough."""
        run, began, first = self.folder / "run", time.perf_counter(), None
        shutil.rmtree(run, ignore_errors=True)
        command = [
            sys.executable,
            "-m",
            "audiotrain",
            f"run_dir={run}",
            f"cache.path={self.folder}/cache",
            *QUIET,
            *overrides,
        ]
        with open(self.folder / "train.log", "w") as log:
            process = subprocess.Popen(command, env=ENV, stdout=log, stderr=log)

        def logged() -> Records:
            lines = (run / "metrics.jsonl").read_text().split("\n")[:-1] if (run / "metrics.jsonl").exists() else []
            return [json.loads(line) for line in lines]

        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.5)
            if records := logged():
                first = first or time.perf_counter() - began - sum(record["time/step"] for record in records)
                if until(records):
                    os.kill(process.pid, 9)
        if ended[1] not in (0, 9) or not logged():
            sys.exit((self.folder / "train.log").read_text())
        return {
            "wall": time.perf_counter() - began,
            "start": first,
            "records": logged(),
            "gigabytes": ended[2].ru_maxrss / 1e6,
        }

    def musicgen(self, size: str) -> tuple[str, ...]:
        parts = (f"compression_model_checkpoint={self.folder}/encodec", "conditioners.description.t5.name=t5-small")
        batch = (f"dataset.batch_size={ROWS[size]}", "dataset.segment_duration=5")
        return ("solver=musicgen", f"model={size}", f"dset={self.folder}/songs", *parts, *batch)

    def job_tiny(self) -> dict[str, Any]:
        steps = PASSES * json.loads((self.folder / "prepared.json").read_text())["seconds_of_music"] // (4 * 5)
        ours, theirs = [], []
        for _ in range(self.rounds):
            shutil.rmtree(self.folder / "cache", ignore_errors=True)
            ours.append(self.train(*self.musicgen("tiny"), f"optim.steps={steps}"))
            theirs.append(self.side("audiocraft", "train_steps", "tiny"))
        whole = [one["ready"] - one["began"] + steps * step for one in theirs for step in one["seconds"]]
        warm = self.train(*self.musicgen("tiny"), until=lambda records: True)["start"]
        memory = {"ours": ours[-1]["gigabytes"], "peer": theirs[-1]["gigabytes"]}
        outside = statistics.median(one["wall"] - sum(step["time/step"] for step in one["records"]) for one in ours)
        more = {"steps": steps, "parts": step_parts([record for one in ours for record in one["records"]])}
        more |= {"outside_steps": outside, "gigabytes": memory, "seconds_to_first_step": warm}
        return {"job_tiny": compared([one["wall"] for one in ours], {"audiocraft": whole}, **more)}

    def step_small(self) -> dict[str, Any]:
        records, theirs = [], []
        self.train(*self.musicgen("tiny"), until=lambda records: True)  # Warms the cache.
        for _ in range(self.rounds):
            # The peer's timed step leaves out the average, which both update every tenth step.
            small = (*self.musicgen("small"), "optim.ema.use=false")
            ours = self.train(*small, until=lambda records: len(records) >= WARM_UP_STEPS + TIMED_STEPS)
            records += ours["records"][WARM_UP_STEPS:]
            theirs.append(self.side("audiocraft", "train_steps", "small"))
        peak = self.side("audiotrain", "peak")["flops"]
        rates = [record["flops"] / (record["time/forward"] + record["time/backward"]) for record in records]
        more = {"parts": step_parts(records), "matmul_peak": peak, "share_of_peak": statistics.median(rates) / peak}
        more |= {
            "gigabytes": {"ours": ours["gigabytes"], "peer": theirs[-1]["gigabytes"]},
            "seconds_to_first_step": ours["start"],
        }
        peer = {"audiocraft": [step for one in theirs for step in one["seconds"]]}
        return {"step_small": compared([record["time/step"] for record in records], peer, **more)}

    def lm_tiny(self) -> dict[str, Any]:
        seconds, _ = self.alternate(
            audiotrain=("lm",), audiocraft=("lm_audiocraft",), transformers=("lm_transformers",)
        )
        return {"lm_tiny": compared(seconds.pop("audiotrain"), seconds)}

    def encode(self) -> dict[str, Any]:
        seconds, last = self.alternate(audiotrain=("encode",), transformers=("encode",))
        equal = statistics.mean(a == b for a, b in zip(*(side["tokens"] for side in last.values()), strict=True))
        return {"encode": compared(seconds.pop("audiotrain"), seconds, tokens_equal=equal)}

    def generate_tiny(self) -> dict[str, Any]:
        peers = {name: (f"generate_{name}", "tiny") for name in ("audiocraft", "transformers")}
        seconds, _ = self.alternate(audiotrain=("generate", "tiny"), **peers)
        return {"generate_tiny": compared(seconds.pop("audiotrain"), seconds)}

    def generate_small(self) -> dict[str, Any]:
        peers = {name: (f"generate_{name}", "small") for name in ("audiocraft", "transformers")}
        seconds, _ = self.alternate(
            audiotrain=("generate", "small"), audiotrain_int8=("generate", "small", "int8"), **peers
        )
        plain, int8 = seconds.pop("audiotrain"), seconds.pop("audiotrain_int8")
        return {"generate_small": compared(plain, seconds), "generate_small_int8": compared(int8, seconds)}

    def time_to_loss(self) -> dict[str, Any]:
        mini = ("solver=musicgen/mini", f"dset={self.data}", f"optim.steps={self.loss_steps}")

        def baseline(rate: float, seed: int) -> dict[str, Any]:
            return self.train(*mini, *MUSICGEN_RECIPE, f"optim.lr={rate}", f"seed={seed}")

        self.train(*mini, until=lambda records: True)  # Warms the cache.
        tried = {rate: baseline(rate, SEEDS[0]) for rate in RATES}
        finals = {rate: run["records"][-1]["valid/ce"] for rate, run in tried.items()}
        best, ours, theirs, steps = min(finals, key=finals.__getitem__), [], [], []
        for seed in SEEDS:
            plain = tried[best] if seed == SEEDS[0] else baseline(best, seed)

            def reached(records: Records, target: float = plain["records"][-1]["valid/ce"]) -> int:
                return next((n for n, record in enumerate(records, 1) if record.get("valid/ce", 99) <= target), 0)

            often = ("valid.every_steps=20", "checkpoint.every_steps=20")
            run = self.train(*mini, f"seed={seed}", *often, until=lambda records, test=reached: bool(test(records)))
            steps.append(reached(run["records"]))
            ours.append(run["wall"] if steps[-1] else float("inf"))
            theirs.append(plain["wall"])
        losses = self.side("audiotrain", "losses", str(self.folder / "run"))
        more = {
            "final_loss_by_rate": finals,
            "our_steps": steps,
            "loss_by_precision": {p: losses[p] for p in ("float32", "int8")},
        }
        return {"time_to_loss": compared(ours, {"MusicGen's recipe": theirs}, **more)}


def main() -> None:
    names = ["lm_tiny", "encode", "generate_tiny", "generate_small", "job_tiny", "step_small", "time_to_loss"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", required=True, help="a folder of real songs")
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--loss-steps", type=int, default=600, help="the length of both recipes in time_to_loss")
    parser.add_argument("--keep", type=Path, help="a folder to keep the prepared models in, for another time")
    args, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench(
            (args.keep or Path(temporary)).absolute(), args.peers.absolute(), args.data, args.rounds, args.loss_steps
        )
        for name in args.only:
            for title, result in getattr(bench, name)().items():
                results[title] = result
                print(f"{title:22}{result['ours']:9.3f} s{result['peer']:10.3f} s{result['ratio']:7.2f} x", flush=True)
            args.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
