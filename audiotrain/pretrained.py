"""Loading transformers' models whole, from the hub or a folder, with errors that say what to do."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from audiotrain import console
from audiotrain.errors import UserError, first_line, listing


def quiet_transformers() -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


@contextmanager
def transformers_quieted() -> Iterator[None]:
    """Silence transformers' warnings and progress bars for a while, and then put both back as they were."""
    from transformers.utils import logging

    verbosity = logging.get_logger().level
    had_progress_bars = logging.is_progress_bar_enabled()
    quiet_transformers()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


@transformers_quieted()
def load_pretrained(
    model_class: Any, name: str, *, advice: str, check: Callable[[Any], None] | None = None, spare_heads: bool = False
) -> Any:
    """`model_class.from_pretrained` in float32, refusing another architecture or missing weights.

    `advice` ends every error: it names the settings that lead on. `check` sees the config before any weight is read.
    """
    import torch

    name = os.path.expanduser(name)
    local = os.path.exists(name)
    if local and not os.path.isfile(os.path.join(name, "config.json")):
        raise UserError(f"{name} is not a folder with a config.json, as save_pretrained writes one. {advice}")
    if not local and (name.startswith((".", os.sep)) or name.count("/") > 1):
        raise UserError(f"The folder {name} does not exist. {advice}")
    wanted = model_class.config_class.model_type
    try:
        stored = model_class.config_class.get_config_dict(name)[0]
        if check:
            check(stored)
        if (found := stored.get("model_type")) != wanted:
            raise UserError(f"{name} holds a model of type {found}, not {wanted}. {advice}")
        if re.search(r'implementation\w*": (\{[^}]*)?"[^"]*/', json.dumps(stored)):
            raise UserError(f"{name}'s config asks for code from the hub, which is never run. {advice}")
        model, report = model_class.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    except UserError:
        raise
    except Exception as error:  # The hub client and each weight format raise kinds of their own.
        failure = f"Cannot load {name}" if local else f"Cannot download {name}, and no folder has that name"
        raise UserError(f"{failure} ({first_line(error)}).\n{advice}") from error
    if report["missing_keys"]:
        raise UserError(f"{name} lacks the weights {listing(sorted(report['missing_keys']), 3)}. {advice}")
    # T5's files also hold its decoder, and MusicGen's its sinusoids.
    spare = [key for key in report["unexpected_keys"] if not re.match(r"decoder\.[bef]|lm_head|.*embed_positions", key)]
    if spare and not spare_heads:
        console.note(
            f"these weights of {name} have no place in the model, and are left out: {listing(sorted(spare), 3)}."
        )
    return model.requires_grad_(False).eval()


def public_name(name: str) -> str:
    """A hub name as it is, and a folder without the path to it, for what may be published."""
    name = name.removeprefix("//pretrained/")
    return os.path.basename(os.path.abspath(name)) if os.path.exists(os.path.expanduser(name)) else name
