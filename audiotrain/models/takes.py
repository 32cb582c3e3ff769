"""The one streaming call, for documents, pipes and the server: several texts at once, each with its own options."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Take:
    """One text on its way to sound. `AudioLM.take` makes one, and `AudioLM.perform` moves some on together."""

    batch_key: Hashable  # Takes of one model that share it can be performed together.
    finished: bool = False


# Each item follows a little work, so a caller can stop or turn to other work between any two. Samples may be empty.
Round = Iterator[tuple[Take, np.ndarray]]
