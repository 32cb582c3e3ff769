"""What labelling gives: rows for a table, and the stretches that it left out."""

from typing import NamedTuple

from audiotrain.corpus.clip import LABELLED_BY, MODEL_LABELLED, Clip


class Row(NamedTuple):
    recording: Clip
    fields: dict[str, str]  # Every column but the file's.


class LeftOut(NamedTuple):
    path: str
    start: float
    end: float
    reason: str
    heard: str = ""  # What the recogniser made of it, if anything.


def model_labelled(maker: str) -> dict[str, str]:
    """The field by which a table, and then a model card, say where the labels came from."""
    return {LABELLED_BY: f"{MODEL_LABELLED} by {maker}"}
