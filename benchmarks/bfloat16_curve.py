"""A recipe's validation losses in float32 and in bfloat16, from one seed. The runs are kept in FOLDER, to be judged.

    python benchmarks/bfloat16_curve.py FOLDER OVERRIDE ...

Without AMX, torch multiplies bfloat16 matrices up to a hundred times too slowly to train. So there the products are
computed as AMX computes them: from bfloat16 values, summed in float32, and rounded to bfloat16.
"""

import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import audiotrain
from audiotrain.training.host import keep_freed_memory
from audiotrain.utils import console
from audiotrain.utils.devices import has_amx

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}


class EmulatedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in PRODUCTS and args[0].dtype == torch.bfloat16:
            return func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def main(folder: str, *overrides: str) -> None:
    keep_freed_memory()
    curves = []
    for dtype in ("float32", "bfloat16"):
        settings = [*overrides, f"autocast_dtype={dtype}", f"run_dir={folder}/{dtype}", "generate.every_steps=0"]
        with console.muted(), EmulatedProducts() if dtype == "bfloat16" and not has_amx() else nullcontext():
            run = audiotrain.train(overrides=settings)
        curves.append({record["step"]: record["valid/ce"] for record in run.metrics if "valid/ce" in record})
    print(f"{'step':>6}{'float32':>10}{'bfloat16':>10}")
    for step, loss in curves[0].items():
        print(f"{step:6}{loss:10.4f}{curves[1][step]:10.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
