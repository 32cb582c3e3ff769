"""The order that callbacks run in."""

from collections.abc import Sequence

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping

from audiotrain.errors import UserError
from audiotrain.training.callbacks.checkpoints import Checkpoints


def in_running_order(callbacks: Sequence[Callback]) -> list[Callback]:
    """As given, but with any `EarlyStopping` ahead of our checkpoints, so that they hold its count up to date."""
    ordered: list[Callback] = []
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UserError(f"{callback!r} is not a callback. Give an instance of a subclass of lightning.Callback.")
        place = _place_of_checkpoints(ordered) if isinstance(callback, EarlyStopping) else len(ordered)
        ordered.insert(place, callback)
    return ordered


def _place_of_checkpoints(callbacks: list[Callback]) -> int:
    for place, callback in enumerate(callbacks):
        if isinstance(callback, Checkpoints):
            return place
    return len(callbacks)
