"""The order that callbacks run in."""

from collections.abc import Sequence

from lightning.pytorch import Callback

from audiotrain.training.callbacks.base import StepCallback
from audiotrain.training.callbacks.checkpoints import Checkpoints
from audiotrain.training.callbacks.reporting import Reporting
from audiotrain.utils.errors import UserError


def in_running_order(callbacks: Sequence[Callback]) -> list[Callback]:
    """As given, but with Lightning's plain callbacks ahead of those of ours that record a step.

    They expect that, as Lightning saves last: what they log is in the step's row, and their state in its checkpoint.
    """
    ordered: list[Callback] = []
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UserError(f"{callback!r} is not a callback. Give an instance of a subclass of lightning.Callback.")
        place = len(ordered) if isinstance(callback, StepCallback) else _place_before_recording(ordered)
        ordered.insert(place, callback)
    return ordered


def _place_before_recording(callbacks: list[Callback]) -> int:
    for place, callback in enumerate(callbacks):
        if isinstance(callback, Reporting | Checkpoints):
            return place
    return len(callbacks)
