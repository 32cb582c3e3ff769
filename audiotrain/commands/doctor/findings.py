"""What `doctor` finds, as lines and as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from audiotrain.utils import console
from audiotrain.utils.errors import printable

Status = Literal["ok", "warning", "failed"]
STATUS_WIDTH = 9
NAME_WIDTH = 22


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    fix: str = ""
    traceback: str = ""  # Of an error that was not foreseen.

    def __str__(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        parts = [*self.detail.splitlines(), *self.fix.splitlines()]
        below = "\n" + " " * (STATUS_WIDTH + NAME_WIDTH)
        return f"{status:{STATUS_WIDTH}}{self.name:{NAME_WIDTH}}{below.join(map(printable, parts))}"


@dataclass(frozen=True)
class Estimate:
    """Of what is left of the whole job."""

    steps: int
    seconds_per_step: float
    seconds_by_part: dict[str, float]
    memory_bytes: int  # For one process: the most that the first rank's held in the trial, with a margin.
    gpu_memory_bytes: int | None
    checkpoint_bytes: int
    cache_bytes: int
    disk_bytes: int  # For the checkpoints, at most, and the cache.

    @property
    def seconds(self) -> float:
        return sum(self.seconds_by_part.values())

    def __str__(self) -> str:
        parts = [f"{name} {console.span(seconds)}" for name, seconds in self.seconds_by_part.items() if seconds >= 0.05]
        memory = f"about {console.size(self.memory_bytes)} for each process"
        if self.gpu_memory_bytes is not None:
            memory = f"{console.size(self.gpu_memory_bytes)} on each GPU, and {memory}"
        steps = f"{console.count(self.steps, 'step')} of {self.seconds_per_step:.3g} s"
        disk = f"{console.size(self.checkpoint_bytes)} a checkpoint, and {console.size(self.cache_bytes)} of cache"
        rows = {
            "Time": f"about {console.span(self.seconds)}, for {steps}",
            "": ", ".join(parts),
            "Memory": memory,
            "Disk": f"up to {console.size(self.disk_bytes)}: {disk}",
        }
        return "\n".join(f"{title:{STATUS_WIDTH}}{text}" for title, text in rows.items() if text)


@dataclass
class Diagnosis:
    """What `audiotrain.doctor` returns. `estimate` is None unless the job could be tried."""

    versions: dict[str, str]
    devices: list[dict[str, Any]]
    checks: list[Finding] = field(default_factory=list)
    estimate: Estimate | None = None

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.checks if finding.status == "failed"]

    @property
    def ok(self) -> bool:
        return not self.failures

    def as_json(self) -> dict[str, Any]:
        content = {"ok": self.ok, **asdict(self)}
        if self.estimate:
            content["estimate"]["seconds"] = self.estimate.seconds
        return content

    def __str__(self) -> str:
        return "\n".join(map(str, [*self.checks, *filter(None, [self.estimate])]))
