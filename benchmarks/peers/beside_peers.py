"""The rows that have a peer. The sides take turns, because a machine's speed drifts."""

import shutil
import statistics
from functools import cached_property

from runner import Records, Runner, has_a_step, seconds_in_steps
from work import CODEC_RECIPE, SEGMENT_SECONDS, SIZES, TIMED_STEPS, WARM_UP_STEPS, Result, Rows, compare

PASSES = 20  # Over the music, in job_tiny.
LOADER_WORKERS = (0, 1, 2)  # AudioCraft is given whichever is fastest.


def step_parts(records: Records) -> dict[str, float]:
    """The median time of each part of a step, and its FLOPs."""
    names = [name for name in records[0] if name.startswith("time/") or name == "flops"]
    return {name: statistics.median(record[name] for record in records) for name in names}


def model_flops_per_second(record: dict[str, float]) -> float:
    return record["flops"] / (record["time/forward"] + record["time/backward"])


def has_timed_steps(records: Records) -> bool:
    return len(records) >= WARM_UP_STEPS + TIMED_STEPS


class BesidePeers:
    def __init__(self, runner: Runner, rounds: int, voice: str) -> None:
        self.runner = runner
        self.rounds = rounds
        self.voice = voice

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

    def speak(self) -> Rows:
        """From text to samples, a sentence at a time."""
        run = self.runner.trained("voice", ["solver=tts/voice", f"dset={self.voice}"])
        seconds = self.runner.take_turns({"audiotrain": ["speak", str(run)], "piper": ["speak"]}, self.rounds)
        ours = seconds.pop("audiotrain")
        row = compare(ours, seconds)
        row["quality"] = {
            side: self.runner.run_alone("audiotrain", ["judge", side]) for side in ("audiotrain", "piper")
        }
        return {"speak": row}

    def job_tiny(self) -> Rows:
        """Whole jobs from an empty cache, with the weight average on both sides."""
        return {"job_tiny_1_pass": self._job(1, self.rounds), "job_tiny": self._job(PASSES, rounds=1)}

    def step_small(self) -> Rows:
        """A whole update from a warm cache, with no weight average on either side."""
        self.runner.train(self.runner.musicgen("tiny"), until=has_a_step)  # Warms the cache.
        overrides = [*self.runner.musicgen("small"), "optim.ema.use=false"]
        row, records = self._steps(overrides, ["train_steps", "small", str(self._best_workers)])
        peak = self.runner.run_alone("audiotrain", ["peak"])["flops"]
        row["matmul_peak"] = peak
        row["share_of_peak"] = statistics.median(model_flops_per_second(record) for record in records) / peak
        return {"step_small": row}

    def step_codec(self) -> Rows:
        """A whole update of EnCodec and its discriminator, with the weight average on both sides."""
        row, _ = self._steps([*CODEC_RECIPE, f"dset={self.runner.folder}/songs"], ["codec_steps"])
        return {"step_codec": row}

    def _steps(self, overrides: list[str], peer_job: list[str]) -> tuple[Result, Records]:
        """The row for each side's steps after the warm-up, and the records of our steps."""
        records = []
        peer_seconds = []
        for _ in range(self.rounds):
            our_run = self.runner.train(overrides, until=has_timed_steps)
            records += our_run.records[WARM_UP_STEPS:]
            peer_run = self.runner.run_alone("audiocraft", peer_job)
            peer_seconds += peer_run["seconds"]

        row = compare([record["time/step"] for record in records], {"audiocraft": peer_seconds})
        row["parts"] = step_parts(records)
        row["gigabytes"] = {"ours": our_run.gigabytes, "peer": peer_run["gigabytes"]}
        row["seconds_to_first_step"] = our_run.seconds_to_first_step
        return row, records

    def _job(self, passes: int, rounds: int) -> Result:
        steps = passes * self.runner.seconds_of_music // (SIZES["tiny"].batch_size * SEGMENT_SECONDS)
        peer_job = ["train_job", str(steps), str(self._best_workers)]
        our_runs = []
        peer_runs = []
        for _ in range(rounds):
            shutil.rmtree(self.runner.cache, ignore_errors=True)
            our_runs.append(self.runner.train([*self.runner.musicgen("tiny"), f"optim.steps={steps}"]))
            peer_runs.append(self.runner.run_alone("audiocraft", peer_job))

        peer_seconds = [run["ended"] - run["began"] for run in peer_runs]
        row = compare([run.seconds for run in our_runs], {"audiocraft": peer_seconds})
        row["steps"] = steps
        row["peer_step_by_workers"] = self._step_seconds_by_workers
        row["parts"] = step_parts([record for run in our_runs for record in run.records])
        row["outside_steps"] = statistics.median(run.seconds - seconds_in_steps(run.records) for run in our_runs)
        row["gigabytes"] = {"ours": our_runs[-1].gigabytes, "peer": peer_runs[-1]["gigabytes"]}
        return row

    @property
    def _best_workers(self) -> int:
        return min(LOADER_WORKERS, key=self._step_seconds_by_workers.__getitem__)

    @cached_property
    def _step_seconds_by_workers(self) -> dict[int, float]:
        runs = {n: self.runner.run_alone("audiocraft", ["train_steps", "tiny", str(n)]) for n in LOADER_WORKERS}
        return {workers: statistics.median(run["seconds"]) for workers, run in runs.items()}
