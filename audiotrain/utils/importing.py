"""Starting sooner: pausing the garbage collector during imports, and importing only what Lightning needs."""

import gc
import importlib.util
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

# What Lightning takes from torchmetrics, and the submodule that has it.
TORCHMETRICS_NAMES = {"Metric": "metric", "MetricCollection": "collections", "__version__": "__about__"}


@contextmanager
def collecting(wanted: bool) -> Iterator[None]:
    """Enable or disable the garbage collector during the block."""
    restore = gc.enable if gc.isenabled() else gc.disable
    if wanted:
        gc.enable()
    else:
        gc.disable()
    try:
        yield
    finally:
        restore()


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Speed up the first import of torch and other large libraries, and exclude their objects from later collections.

    The exclusion lasts for the rest of the process, so only the command line may use this, not library calls.
    """
    is_first_import = "torch" not in sys.modules
    with collecting(False):
        yield
        if is_first_import:
            gc.freeze()


def import_lightning() -> None:
    """Import Lightning, and put off the rest of torchmetrics until something uses it.

    The whole of torchmetrics imports much of SciPy, transformers and matplotlib, which takes a third of the start-up.
    """
    spec = None if "torchmetrics" in sys.modules else importlib.util.find_spec("torchmetrics")
    if spec is None or spec.loader is None:
        return
    loader = spec.loader
    package = sys.modules["torchmetrics"] = importlib.util.module_from_spec(spec)
    vars(package)["_logger"] = logging.getLogger("torchmetrics")  # Its submodules import this.
    with suppress(ImportError, AttributeError):  # A name that another version keeps elsewhere completes the package.
        importlib.import_module("torchmetrics.utilities")  # First, since it and `metric` import each other.
        for name, submodule in TORCHMETRICS_NAMES.items():
            setattr(package, name, getattr(importlib.import_module(f"torchmetrics.{submodule}"), name))
    path = package.__path__

    def complete(name: str) -> Any:
        del package.__getattr__
        package.__path__ = path
        loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = complete
    importlib.import_module("lightning.pytorch")
    if "__getattr__" in vars(package):
        del package.__path__  # So that any later import from the package completes it first.
