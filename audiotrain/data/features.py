"""The features of frame conditioners: extracted from whole clips, cached, and cropped along with the tokens."""

import copy
import json
import os
from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from audiotrain import audio
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import disk_cached
from audiotrain.data.augment import Augmentation
from audiotrain.data.cache import checked_places, variant_key
from audiotrain.data.windows import Framing, Segment, Variant, variant_of
from audiotrain.nn.conditioners import FrameConditioner
from audiotrain.utils import console
from audiotrain.utils.cache_store import Store, key_of, locked, plug_in_code
from audiotrain.utils.devices import seeded
from audiotrain.utils.errors import UserError

CPU = torch.device("cpu")


class FeatureReader:
    """Gets one frame conditioner's features from clips, recordings and tensors, as float32 [steps, dim] arrays.

    A step is one frame. A built-in conditioner whose features have another rate names a subclass as its `reader_class`.
    """

    cache_name: ClassVar[str] = "conditions"
    always_cached: ClassVar[bool] = False  # Even with cache.use=false: one entry serves every augmentation.
    repeats: ClassVar[bool] = False  # Whether features that end before the audio does start again.
    sets_notes: ClassVar[bool] = False  # Whether they say when each note ends, so that notes cannot drone.
    unused_draws: ClassVar[int] = 0  # Random numbers that a training prompt skips, so that stored runs resume exactly.

    def __init__(self, name: str, conditioner: FrameConditioner, framing: Framing, max_delay: int) -> None:
        self.name = name
        self.conditioner = conditioner
        self.framing = framing
        self.max_delay = max_delay  # A window has so many more steps than frames.

    def cover_window(self, frames: int) -> None:
        """Called with the model's window, for a conditioner whose size depends on it."""

    # In training

    @cached_property
    def cache_key_parts(self) -> list[object]:
        """All that decides the features besides the audio: the class's code, its arguments and the codec's timing."""
        settings = json.dumps(self.conditioner.settings(), sort_keys=True)
        return [self.cache_name, plug_in_code(self.conditioner), settings, astuple(self.framing)]

    def cache_key(self, variant: Variant, augmentation: Augmentation) -> bytes:
        return key_of(self.cache_key_parts, variant_key(variant, key_of(augmentation.identity), self.framing.channels))

    def cache_entry(self, variant: Variant, augmentation: Augmentation) -> bytes:
        """The features of a whole variant, as the cache holds them."""
        window = self.framing.read(variant, 0, self.framing.frames(variant))
        samples = self.framing.augmented([window], augmentation, CPU)[0]
        return self.of_samples(samples.numpy(), variant.clip.path).tobytes()

    def crop_entry(
        self, entry: bytes | memoryview, variant: Variant, augmentation: Augmentation, first: int, frames: int
    ) -> np.ndarray:
        """What the model reads for a run of frames, from a `cache_entry`."""
        features = np.frombuffer(entry, np.float32).reshape(-1, self.conditioner.dim)
        return features[first : first + frames + self.max_delay].copy()

    def read_crop(self, variant: Variant, augmentation: Augmentation, first: int, frames: int) -> np.ndarray:
        """`crop_entry` without a cache. It extracts from the whole clip, so that both give the same."""
        return self.crop_entry(self.cache_entry(variant, augmentation), variant, augmentation, first, frames)

    # In generation

    def of_clip(self, clip: Clip, first: int, frames: int, cache: Path) -> np.ndarray:
        """What the model reads for a run of a clip's own frames."""
        return self.read_crop(Variant(clip), Augmentation(), first, frames)

    def of_value(self, value: Any) -> tuple[np.ndarray, int]:
        """The features and their length in frames, from a [frames, dim] tensor or from the path of a recording."""
        if isinstance(value, str | os.PathLike):
            return self.of_recording(Path(value).expanduser())
        features = self._checked(value, None, f"The condition {self.name} must be the path of a recording, or")
        return self.of_frames(features), len(features)

    def of_recording(self, path: Path) -> tuple[np.ndarray, int]:
        samples = audio.read(path, self.framing.sample_rate)
        if not len(samples):
            raise UserError(f"{path} has no audio to take the condition {self.name} from. Give a longer recording.")
        features = self.of_samples(samples, str(path))
        return features, len(features)

    def of_frames(self, features: np.ndarray) -> np.ndarray:
        """[frames, dim] features at this conditioner's own rate."""
        return features

    def of_samples(self, samples: np.ndarray, source: str = "the prompt") -> np.ndarray:
        """The features of [samples] or [channels, samples] at the codec's rate. An error names their `source`."""
        mono = np.atleast_2d(samples).mean(0)
        mono = np.pad(mono, (0, -len(mono) % self.framing.hop))
        frames = len(mono) // self.framing.hop
        conditioner = self.conditioner
        if conditioner.training or not all(tensor.is_cpu for tensor in conditioner.state_dict().values()):
            conditioner = copy.deepcopy(conditioner).cpu().eval()
        with torch.no_grad(), torch.autocast("cpu", enabled=False), seeded(CPU, 0):
            features = conditioner.extract(torch.from_numpy(mono), self.framing.sample_rate, frames)
        return self._checked(features, frames, f"For {source}, {type(conditioner).__name__}.extract must return")

    def window(self, features: np.ndarray, lead_in: np.ndarray | None, first: int, frames: int) -> np.ndarray:
        """What the model reads for a run of frames. `first` is negative in a prompt, whose features are `lead_in`."""
        if lead_in is not None and first < 0:
            features, first = np.concatenate([lead_in, features[:frames]]), first + len(lead_in)
        return features[first : first + frames + self.max_delay]

    def _checked(self, value: Any, frames: int | None, subject: str) -> np.ndarray:
        """`value` as an array of `frames` rows, or of any number for None. `subject` begins the error's sentence."""
        dim = self.conditioner.dim
        found = f"a {type(value).__name__}"
        if isinstance(value, torch.Tensor):
            value = value.detach().float().cpu().numpy()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            found = f"the shape {list(value.shape)}"
            if value.ndim == 2 and value.shape[1] == dim and len(value) == (frames or len(value)) > 0:
                features = value.astype(np.float32)
                if np.isfinite(features).all():
                    return features
                found = "NaN or infinity"
        raise UserError(
            f"{subject} a tensor of finite numbers with the shape [{frames or 'frames'}, {dim}], not {found}."
        )


class ClipFeatures:
    """One frame conditioner's features for the segments of a list of clips. It can be sent to loader workers."""

    def __init__(
        self,
        reader: FeatureReader,
        clips: Sequence[Clip],
        variants: int,
        augmentation: Augmentation,
        cache: Path | None,
    ) -> None:
        """This extracts whatever the `cache` lacks. Without one, every segment's features are extracted anew."""
        # Copies, which stay on the CPU and do not change while the model trains.
        self.reader = copy.deepcopy(reader)
        self.reader.conditioner.cpu().eval()
        self._augmentation = copy.deepcopy(augmentation)
        self._store = None
        if cache is not None:
            variants = 1 if reader.always_cached else variants
            self._store = Store(cache / reader.cache_name)
            self._places = self._fill(self._store, clips, variants).reshape(len(clips), variants)

    def __call__(self, segment: Segment) -> np.ndarray:
        if self._store is None:
            return self.reader.read_crop(segment.audio, self._augmentation, segment.first, segment.frames)
        entry = self._store.read_checked(
            self._places[segment.clip, 0 if self.reader.always_cached else segment.variant]
        )
        return self.reader.crop_entry(entry, segment.audio, self._augmentation, segment.first, segment.frames)

    def _fill(self, store: Store, clips: Sequence[Clip], variants: int) -> np.ndarray:
        """Extract the missing entries, and return the places of all."""
        keys = _keys(clips, variants, self._augmentation, self.reader)
        places = checked_places(store, keys)
        if (places["shard"] >= 0).all():
            return places
        with locked(store.folder):
            rows = np.flatnonzero(store.locate(keys)["shard"] < 0)  # Another rank may just have made them.
            missing = {keys[row]: divmod(row, variants) for row in rows.tolist()}
            if missing:
                progress = console.progress(f"Extracting {self.reader.name}", len(missing))
                with store.appending() as put, progress as advance, audio.reading_forward():
                    for key, (clip, number) in missing.items():
                        variant = variant_of(clips[clip], number, self._augmentation)
                        put({key: self.reader.cache_entry(variant, self._augmentation)})
                        advance(1)
        return checked_places(store, keys)


@disk_cached
def _keys(clips: Sequence[Clip], variants: int, augmentation: Augmentation, reader: FeatureReader) -> np.ndarray:
    all_variants = (variant_of(clip, number, augmentation) for clip in clips for number in range(variants))
    return np.fromiter((reader.cache_key(variant, augmentation) for variant in all_variants), "S16")
