"""The machine's devices and the libraries' versions."""

import platform
from importlib import metadata
from typing import Any

import torch

from audiotrain import __version__
from audiotrain.commands.doctor.findings import Finding
from audiotrain.training.footprint import memory_of
from audiotrain.utils import console
from audiotrain.utils.cores import usable_cores
from audiotrain.utils.devices import APPLE_GPU, has_cuda, unused_gpu

LIBRARIES = ("torch", "lightning", "transformers", "hydra-core")


def versions() -> dict[str, str]:
    found = {"audiotrain": __version__, "python": platform.python_version()}
    found |= {name: metadata.version(name) for name in LIBRARIES}
    if torch.version.cuda:
        found["cuda"] = torch.version.cuda
    return found | {"system": f"{platform.system()} {platform.machine()}"}


def devices() -> list[dict[str, Any]]:
    """The CPU, and then each GPU that torch can use."""
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    cpu = {"device": "cpu", "name": name, "memory_bytes": memory_of(torch.device("cpu")), "cores": usable_cores()}
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count() if has_cuda() else 0)]
    return [cpu] + [
        {"device": str(gpu), "name": torch.cuda.get_device_name(gpu), "memory_bytes": memory_of(gpu)} for gpu in gpus
    ]


def describe_versions(found: dict[str, str]) -> Finding:
    return Finding("versions", "ok", ", ".join(f"{name} {version}" for name, version in found.items()))


def describe_devices(found: list[dict[str, Any]], is_chosen: bool) -> Finding:
    """A GPU that lies idle is a failure, unless the user has chosen the device."""
    lines = [f"{one['device']}: {one['name']}, {console.size(one['memory_bytes'])}" for one in found]
    lines[0] += f", {console.count(found[0]['cores'], 'core')}"
    if len(found) == 1:
        lines[0] += ", and no GPU"
    reason = None if is_chosen else unused_gpu()
    if not reason:
        return Finding("devices", "ok", "\n".join(lines))
    fix = f"{reason[0].upper()}{reason[1:]}"
    if reason == APPLE_GPU:
        return Finding("devices", "warning", "\n".join(lines), fix)
    return Finding("devices", "failed", "\n".join(lines), f"{fix} To use the CPU, give trainer.accelerator=cpu.")
