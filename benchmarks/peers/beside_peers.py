"""The rows that have a peer. The sides take turns, because a machine's speed drifts."""

import shutil
import statistics
from functools import cached_property

import torch
from runner import Records, Runner, has_a_step, has_timed_steps, seconds_in_steps
from work import CODEC_RECIPE, MAGNET, SEGMENT_SECONDS, SIZES, WARM_UP_STEPS, Result, Rows, compare

from audiotrain.utils.devices import bfloat16_is_faster

PASSES = 20  # Over the music, in job_tiny.
LOADER_WORKERS = (0, 1, 2)  # AudioCraft is given whichever is fastest.
NARROW_DTYPES = ("float16", "bfloat16", "qint8")
BFLOAT16 = ("autocast=true", "autocast_dtype=bfloat16")
SHORT_AND_LONG_SECONDS = (3, 30)


def step_parts(records: Records) -> dict[str, float]:
    """The median time of each part of a step, and its FLOPs."""
    names = [name for name in records[0] if name.startswith("time/") or name == "flops"]
    return {name: statistics.median(record[name] for record in records) for name in names}


def model_flops_per_second(record: dict[str, float]) -> float:
    return record["flops"] / (record["time/forward"] + record["time/backward"])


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
        """Each side at its default precision, and then both at each width of weights. A group fills the memory."""
        peers = {"audiocraft": ["generate_audiocraft", "small"], "transformers": ["generate_transformers", "small"]}
        jobs = {f"audiotrain_{name}": ["generate", "small", name] for name in ("auto", "float32", "int8")}
        seconds = self.runner.take_turns(jobs | peers, self.rounds)
        auto, float32, int8 = (seconds.pop(side) for side in jobs)
        rows = {
            "generate_small": compare(auto, seconds),
            "generate_small_int8": compare(int8, seconds),
            "generate_small_both_32": compare(float32, seconds),
        }

        peers = {f"transformers_{dtype}": ["generate_transformers", "small", dtype] for dtype in NARROW_DTYPES}
        del jobs["audiotrain_float32"]
        seconds = self.runner.take_turns(jobs | peers, self.rounds)
        auto, int8 = (seconds.pop(side) for side in jobs)
        rows["generate_small_both_8"] = compare(int8, {"transformers_qint8": seconds.pop("transformers_qint8")})
        return rows | {"generate_small_both_16": compare(auto, seconds)}

    def generate_magnet(self) -> Rows:
        seconds = self.runner.take_turns({"audiotrain": ["magnet"], "audiocraft": ["magnet"]}, self.rounds)
        ours = seconds.pop("audiotrain")
        return {"generate_magnet": compare(ours, seconds)}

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
        """A whole job from an empty cache, with the weight average and float32 on both sides."""
        return {"job_tiny": self._job(PASSES, rounds=1)}

    def job_tiny_1_pass(self) -> Rows:
        return {"job_tiny_1_pass": self._job(1, self.rounds)}

    def step_small(self) -> Rows:
        """A whole update from a warm cache, with no weight average on either side.

        Where our default is bfloat16, each side is also timed at the other's precision.
        """
        overrides = self._warm(self.runner.musicgen("small"))
        peer_job = ["train_steps", "small", str(self._best_workers)]
        row, records = self._steps(overrides, peer_job)
        rows = {"step_small": row}
        if bfloat16_is_faster(torch.device("cpu"), SIZES["small"].dim):
            rows["step_small_both_16"], _ = self._steps(overrides, [*peer_job, *BFLOAT16])
            row, records = self._steps([*overrides, "autocast=false"], peer_job)
            rows["step_small_both_32"] = row
        peak = self.runner.run_alone("audiotrain", ["peak"])["flops"]
        row["matmul_peak"] = peak
        row["share_of_peak"] = statistics.median(model_flops_per_second(record) for record in records) / peak
        return rows

    def step_magnet(self) -> Rows:
        """The same for the masked model at the tiny size, in float32."""
        overrides = self._warm([*self.runner.musicgen("tiny"), "solver=magnet", "autocast=false"])
        return {"step_magnet": self._steps(overrides, ["train_steps", "tiny", str(self._best_workers), MAGNET])[0]}

    def step_by_length(self) -> Rows:
        """The same at the tiny size on one segment, and on one ten times as long."""
        rows = {}
        for seconds in SHORT_AND_LONG_SECONDS:
            batch = ["dataset.batch_size=1", f"dataset.segment_duration={seconds}"]
            overrides = self._warm([*self.runner.musicgen("tiny"), *batch, "autocast=false"])
            peer_job = ["train_steps", "tiny", str(self._best_workers), *batch]
            rows[f"step_{seconds}_seconds"], _ = self._steps(overrides, peer_job)
        return rows

    def step_codec(self) -> Rows:
        """A whole update of EnCodec and its discriminator, with the weight average on both sides."""
        row, _ = self._steps([*CODEC_RECIPE, f"dset={self.runner.folder}/songs"], ["codec_steps"])
        return {"step_codec": row}

    def _warm(self, overrides: list[str]) -> list[str]:
        """Fill the token cache, and return the overrides without the weight average."""
        self.runner.train(self.runner.musicgen("tiny"), until=has_a_step)
        return [*overrides, "optim.ema.use=false"]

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
            our_runs.append(
                self.runner.train([*self.runner.musicgen("tiny"), "autocast=false", f"optim.steps={steps}"])
            )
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
