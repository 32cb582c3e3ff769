"""What decoding remembers between steps."""

from torch import Tensor


class LayerCache:
    """One layer's keys and values, allocated once for `capacity` steps. The text's are computed once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.past: tuple[Tensor, Tensor] | None = None
        self.context: tuple[Tensor, Tensor] | None = None
        # Once set, the next step's place is read from this [1] tensor and no shape changes, as a CUDA graph needs.
        self.position: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append [B, heads, T, head width] of each. Returns all so far or, with a `position`, the whole buffers."""
        *lead, steps, width = keys.shape
        if self.past is None:
            self.past = keys.new_zeros(*lead, self.capacity, width), keys.new_zeros(*lead, self.capacity, width)
        elif steps > 1:
            raise ValueError("A cache that has begun takes one step at a time.")
        all_keys, all_values = self.past
        if self.position is not None:
            return all_keys.index_copy_(2, self.position, keys), all_values.index_copy_(2, self.position, values)
        all_keys.narrow(2, self.length, steps).copy_(keys)
        all_values.narrow(2, self.length, steps).copy_(values)
        self.length += steps
        return all_keys.narrow(2, 0, self.length), all_values.narrow(2, 0, self.length)
