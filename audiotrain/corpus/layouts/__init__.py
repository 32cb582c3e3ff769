"""One small reader for each way of laying out a corpus, and choosing among them."""

from audiotrain.corpus.layouts.base import Layout
from audiotrain.corpus.layouts.choosing import LAYOUTS, read_layout

__all__ = ["LAYOUTS", "Layout", "read_layout"]
