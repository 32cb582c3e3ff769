"""What decoding remembers between steps."""

from torch import Tensor

STEP_AXIS = 2  # Of [B, heads, T, head width].


class LayerCache:
    """One layer's keys and values, allocated once for `capacity` steps. A prefix's states count as steps."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.past: tuple[Tensor, Tensor] | None = None  # Self-attention's keys and values.
        self.context: tuple[Tensor, Tensor] | None = None  # Cross-attention's, which are computed once.
        # Once set, the next step's place is read from this [1] tensor and no shape changes, as a CUDA graph needs.
        self.position: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append [B, heads, T, head width] of each. Returns all so far or, with a `position`, the whole buffers."""
        rows, heads, steps, width = keys.shape
        if self.past is None:
            shape = (rows, heads, self.capacity, width)
            self.past = (keys.new_zeros(shape), keys.new_zeros(shape))
        elif steps > 1:
            raise ValueError("A cache that has begun takes one step at a time.")
        all_keys, all_values = self.past

        if self.position is not None:
            all_keys.index_copy_(STEP_AXIS, self.position, keys)
            all_values.index_copy_(STEP_AXIS, self.position, values)
            return all_keys, all_values

        all_keys.narrow(STEP_AXIS, self.length, steps).copy_(keys)
        all_values.narrow(STEP_AXIS, self.length, steps).copy_(values)
        self.length += steps
        return all_keys.narrow(STEP_AXIS, 0, self.length), all_values.narrow(STEP_AXIS, 0, self.length)
