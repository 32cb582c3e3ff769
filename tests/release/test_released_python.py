"""Every public function, class, method and field of release 88bb2c5, under its old path and with its old arguments."""

import importlib
import inspect
import json
import warnings

import pytest
from helpers import RELEASE

INTERFACE = json.loads((RELEASE / "python.json").read_text())
MODULES = sorted({path.partition(":")[0] for path in INTERFACE})


def find(path):
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def assert_takes(function, released):
    """A call that the release took still binds: by position, by name, and with its defaults left out."""
    signature = inspect.signature(function)
    renamed = getattr(function.__init__ if inspect.isclass(function) else function, "renamed_arguments", {})
    renamed = renamed or getattr(getattr(function, "__new__", None), "renamed_arguments", {})
    if any(argument.startswith("*") for argument in released):  # What follows these is not positional.
        released = [argument for argument in released if not argument.startswith("*")]
    names = [renamed.get(name, name) for name in (argument.rstrip("=") for argument in released)]
    required = [name for name, argument in zip(names, released, strict=True) if not argument.endswith("=")]
    signature.bind(**dict.fromkeys(names))
    signature.bind(**dict.fromkeys(required))
    assert list(signature.parameters)[: len(required)] == required
    kept = [name for name in signature.parameters if name in names]
    assert kept == names
    positional = [name for name, one in signature.parameters.items() if one.kind == one.POSITIONAL_OR_KEYWORD]
    assert positional[: len(names)] == names[: len(positional)]


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_imports_and_takes_its_old_arguments(module):
    faults = []
    for path, arguments in INTERFACE.items():
        if path.partition(":")[0] != module:
            continue
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                found = find(path)
            if arguments is not None:
                assert_takes(found, arguments)
        except (ImportError, AttributeError, TypeError, AssertionError) as error:
            faults.append(f"{path}{arguments or ''}: {error}")
    assert not faults, "\n".join(faults)
