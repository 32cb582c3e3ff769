"""Loading transformers' models whole, from the hub or a folder, with errors that say what to do."""

import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from audiotrain.utils import console
from audiotrain.utils.downloads import CONFIG_FILE, folder_with_weights, model_folder
from audiotrain.utils.errors import UserError, first_line, listing

HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# In a config's JSON: an implementation named as OWNER/REPOSITORY, which transformers would download and run.
HUB_CODE = re.compile(r'implementation\w*": (\{[^}]*)?"[^"]*/')
# T5's files also hold its decoder, and MusicGen's its sinusoids.
KNOWN_SPARE_WEIGHTS = re.compile(r"decoder\.[bef]|lm_head|.*embed_positions")
WEIGHTS_LISTED = 3
# AudioCraft's names for these codecs, each with its name on the hub and its codebooks.
AUDIOCRAFT_DACS = {"dac_44khz": ("descript/dac_44khz", 9), "dac_24khz": ("descript/dac_24khz", 32)}


def quiet_transformers() -> None:
    """Silence transformers for the rest of the process. Library calls use `transformers_quieted`."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


@contextmanager
def transformers_quieted() -> Iterator[None]:
    """Silence transformers' warnings and progress bars for a while, and then put both back as they were."""
    from huggingface_hub import utils as hub
    from transformers.utils import logging

    verbosity = logging.get_logger().level
    had_bars = logging.is_progress_bar_enabled()
    hub_had_bars = not hub.are_progress_bars_disabled()
    quiet_transformers()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
        else:
            logging.disable_progress_bar()
        # transformers switches the hub's bars with its own, though a caller may have set them apart.
        if hub_had_bars:
            hub.enable_progress_bars()
        else:
            hub.disable_progress_bars()


def load_pretrained(
    model_class: Any, name: str, *, advice: str, check: Callable[[Any], None] | None = None, spare_heads: bool = False
) -> Any:
    """`model_class.from_pretrained`, frozen and in float32, refusing another architecture or missing weights.

    `advice` ends every error: it names the settings that lead on. `check` sees the config before any weight is read.
    With `spare_heads`, weights that the model has no place for are left out without a note.
    """
    import torch

    name = os.path.expanduser(name)
    config = read_config(name, advice)
    with transformers_quieted(), explaining_failure(name, advice):
        if check:
            check(config)
        _check_config(name, config, model_class.config_class.model_type, advice)
        folder = folder_with_weights(name, ("generation_config.json",))
        model, report = model_class.from_pretrained(str(folder), dtype=torch.float32, output_loading_info=True)

    missing = sorted(report["missing_keys"])
    if missing:
        raise UserError(f"{name} lacks the weights {listing(missing, WEIGHTS_LISTED)}. {advice}")
    spare = sorted(key for key in report["unexpected_keys"] if not KNOWN_SPARE_WEIGHTS.match(key))
    if spare and not spare_heads:
        listed = listing(spare, WEIGHTS_LISTED)
        console.warn(f"these weights of {name} have no place in the model, and are left out: {listed}.")
    return model.requires_grad_(False).eval()


def read_config(name: str, advice: str) -> dict[str, Any]:
    """The config.json of a folder, or of a model on the hub."""
    _check_name(name, advice)
    with explaining_failure(name, advice):
        return dict(json.loads((model_folder(name) / CONFIG_FILE).read_bytes()))


def import_without(package: str, unused: str) -> ModuleType:
    """Import a package that imports `unused` only for parts that are never called here.

    torchaudio is one such: it fails to load beside many builds of torch.
    """
    stand_in = ModuleType(unused)
    sys.modules.setdefault(unused, stand_in)
    try:
        return importlib.import_module(package)
    finally:
        if sys.modules[unused] is stand_in:
            del sys.modules[unused]


def public_name(name: str) -> str:
    """A hub name as it is, and a folder without the path to it, for what may be published."""
    name = name.removeprefix("//pretrained/")
    path = os.path.expanduser(name)
    if os.path.exists(path) or os.path.isabs(path):
        return os.path.basename(os.path.abspath(path))
    return name


def _check_name(name: str, advice: str) -> None:
    """Refuse what can be neither a saved model's folder nor a name on the hub."""
    is_local = os.path.exists(name)
    if is_local and not os.path.isfile(os.path.join(name, "config.json")):
        raise UserError(f"{name} is not a folder with a config.json, as save_pretrained writes one. {advice}")
    looks_like_path = name.startswith((".", os.sep)) or name.count("/") > 1
    if looks_like_path and not is_local:
        raise UserError(f"The folder {name} does not exist. {advice}")


def _check_config(name: str, config: dict[str, Any], wanted_type: str, advice: str) -> None:
    model_type = config.get("model_type")
    if model_type != wanted_type:
        raise UserError(f"{name} holds a model of type {model_type}, not {wanted_type}. {advice}")
    if HUB_CODE.search(json.dumps(config)):
        raise UserError(f"{name}'s config asks for code from the hub, which is never run. {advice}")


@contextmanager
def explaining_failure(name: str, advice: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The hub client and each weight format raise kinds of their own.
        if os.path.exists(name):
            raise UserError(f"Cannot load {name} ({first_line(error)}).", advice) from error
        reason = first_line(error).partition(". ")[0]
        raise UserError(
            f"Cannot download {name}, and no folder has that name ({reason}).",
            f"Check the name. Where the hub is out of reach, run `hf download {name} --local-dir FOLDER` on another "
            "machine, and give a copy of that folder in its place.",
            advice,
        ) from error
