"""Encoding the cache's batches on a device that may not hold them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from audiotrain.codec.base import Codec
from audiotrain.data.augment import Augmentation
from audiotrain.data.windows import Window, encode
from audiotrain.utils import console
from audiotrain.utils.devices import is_out_of_memory
from audiotrain.utils.errors import UserError


class EncodingWithinMemory:
    """Call it as `encode`. A batch that runs out of memory is halved, and so is every later one that is as large."""

    def __init__(self, codec: Codec, augmentation: Augmentation, device: torch.device) -> None:
        self._codec = codec
        self._augmentation = augmentation
        self._device = device
        self._too_many_frames = float("inf")

    def __call__(self, windows: Sequence[Window]) -> list[Tensor]:
        frames = sum(window.frames for window in windows)
        if frames < self._too_many_frames or len(windows) == 1:
            tokens = self._try(windows)
            if tokens is not None:
                return tokens
            self._learn_from_failure(frames, len(windows))
        half = len(windows) // 2
        return self(windows[:half]) + self(windows[half:])

    def _try(self, windows: Sequence[Window]) -> list[Tensor] | None:
        """None if memory ran out. The error ends here, since its traceback holds on to the tensors."""
        try:
            return encode(windows, self._codec, self._augmentation, self._device)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        return None

    def _learn_from_failure(self, frames: int, windows: int) -> None:
        seconds = frames / self._codec.frame_rate
        if windows == 1:
            raise UserError(
                f"Out of memory on {self._device} while encoding only {seconds:.0f} s of audio. Close other programs "
                "that use it, or build the cache with trainer.accelerator=cpu. What is already encoded is kept."
            )
        console.warn(f"{seconds:.0f} s of audio do not fit on {self._device} at once, so less is encoded at a time.")
        self._too_many_frames = frames
        torch.cuda.empty_cache()
