"""A forced aligner: an HMM of phones, fitted to the recordings that it then aligns.

It is either adapted from the base voice's aligner, or trained from a flat start.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numba
import numpy as np

from audiotrain.text.phones import GAP, Phone, nearest_symbol
from audiotrain.utils.files import atomic

BEAM = 1024  # The states kept per frame, so that time and memory are linear in the audio's length.


@numba.njit(cache=True, nogil=True)
def best_path(scores: np.ndarray, classes: np.ndarray, entering: np.ndarray, optional: np.ndarray) -> np.ndarray:
    """Viterbi search through a left-to-right chain. Returns each frame's state, or nothing if no path ends.

    - `scores`, [frames, classes]: log likelihoods.
    - `classes`, [states]: the class that each state emits.
    - `entering`, [states]: the score added to a path that enters the state.
    - `optional`, [states]: whether the state may be skipped. The first and last may, and no two neighbours may.
    """
    frames = len(scores)
    states = len(classes)
    width = min(states, BEAM)
    firsts = np.zeros(frames, np.int64)  # The beam's first state in each frame.
    moves = np.zeros((frames, width), np.int8)  # Backpointers, as a number of states.
    totals = np.full(states, -np.inf)
    for state in range(2):
        totals[state] = scores[0, classes[state]]

    for frame in range(1, frames):
        previous_first = firsts[frame - 1]
        leader = previous_first + np.argmax(totals[previous_first : previous_first + width])
        first = min(max(leader - width // 2, previous_first), states - width)
        totals[previous_first:first] = -np.inf
        firsts[frame] = first
        # Backwards, so that each state still sees the totals of the frame before.
        for state in range(first + width - 1, first - 1, -1):
            best = totals[state]
            reach = 2 if state > 0 and optional[state - 1] else 1
            for move in range(1, min(reach, state) + 1):
                total = totals[state - move] + entering[state]
                if total > best:
                    best = total
                    moves[frame, state - first] = move
            totals[state] = best + scores[frame, classes[state]]

    state = states - 2 + int(np.argmax(totals[-2:]))
    if totals[state] == -np.inf:
        return np.zeros(0, np.int64)
    path = np.zeros(frames, np.int64)
    for frame in range(frames - 1, -1, -1):
        path[frame] = state
        state -= moves[frame, state - firsts[frame]]
    return path


STATES_PER_PHONE = 3  # The middle state is optional, so a phone lasts at least two frames.
SILENCE = 0  # The class that every pause emits.
ROUNDS = 24
DIAGONAL_ROUNDS = 8  # Rounds with a diagonal covariance. A weak model escapes a poor start more easily.
UNFILTERED_ROUNDS = 12  # After these rounds, clips that do not fit are left out of training.
CHANNEL_ROUNDS = 2
ADAPTATION_ROUNDS = 8
UNFILTERED_ADAPTATION_ROUNDS = 3
START_FRAMES = 20.0  # In adaptation, the mean that a state started with counts as this many frames.
IDENTITY_FRAMES = 2000.0  # Pulls the adaptation's affine transform toward the identity.
PRIOR_FRAMES = 2.0  # Pulls a rare state toward the mean of all.
WORD_PAUSE_PENALTY = -12.0  # Without it, the closure of a stop consonant would be taken for a pause.
CHANNEL_PRIOR_FRAMES = 20
MIDDLE_STATE_BONUS = 1.0
MISFIT_DEVIATIONS = 5.0
MIN_MISFIT_NATS = 1.0  # If all clips fit about equally well, a few deviations mean nothing.
SPARE_FRAMES = 20  # Shrinks a short clip's mismatch, which is mostly chance, as if typical frames were added.


class Utterance(NamedTuple):
    features: np.ndarray  # [frames, features]
    is_loud: np.ndarray  # [frames]
    phones: Sequence[Phone]  # At least one is not a pause.


class Fit(NamedTuple):
    """The alignment of one utterance."""

    durations: np.ndarray | None  # [phones], in frames. None where the audio is too short for them.
    classes: np.ndarray  # [frames]
    mismatch: float  # How much less likely the frames are as these phones than as any, in nats per frame.
    speech_frames: int


class _Chain(NamedTuple):
    """An utterance's HMM states. See `best_path` for the first three fields."""

    classes: np.ndarray
    entering: np.ndarray
    optional: np.ndarray
    phones: np.ndarray  # The index of each state's phone.


class Aligner:
    """Each state is one Gaussian, and all share a covariance, so a few minutes of audio are enough to train them."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self._first_class = {symbol: 1 + STATES_PER_PHONE * row for row, symbol in enumerate(sorted(symbols))}
        self._classes = 1 + STATES_PER_PHONE * len(self._first_class)

    def save(self, path: Path) -> None:
        with atomic(path) as partial, open(partial, "wb") as file:
            np.savez(file, symbols=list(self._first_class), means=self._means, covariance=self._covariance)

    @classmethod
    def load(cls, path: Path, symbols: Iterable[str]) -> Self:
        """A saved aligner, for these symbols. A symbol that it lacks takes the states of the most similar sound."""
        with np.load(path) as saved:
            known, means, covariance = saved["symbols"].tolist(), saved["means"], saved["covariance"]
        first_class = cls(known)._first_class
        aligner = cls(symbols)
        firsts = [first_class[nearest_symbol(symbol, known)] for symbol in aligner._first_class]
        rows = [SILENCE, *(first + state for first in firsts for state in range(STATES_PER_PHONE))]
        aligner._set_gaussians(means[rows], covariance)
        return aligner

    def adapt(self, utterances: Sequence[Utterance], advance: Callable[[int], None]) -> None:
        """Adapt a loaded aligner to a speaker. `advance(1)` is called after each of the `ADAPTATION_ROUNDS`.

        One affine transform moves all the means (MLLR), also those of sounds that are rare here. Each mean then
        follows its own frames, as far as it has any (MAP).
        """
        start = self._means
        chains = [self._chain(utterance.phones) for utterance in utterances]
        adapted = list(utterances)
        trusted = list(range(len(utterances)))
        for number in range(ADAPTATION_ROUNDS):
            fits = [self._align(*pair) for pair in zip(adapted, chains, strict=True)]
            adapted = [self._adapted(utterance, fit.classes) for utterance, fit in zip(utterances, fits, strict=True)]
            if number >= UNFILTERED_ADAPTATION_ROUNDS:
                trusted = np.flatnonzero(~misfits(fits)).tolist() or trusted
            features = np.concatenate([adapted[index].features for index in trusted])
            classes = np.concatenate([fits[index].classes for index in trusted])
            self._estimate(features, classes, self._transformed(start, features, classes), START_FRAMES)
            advance(1)

    def fit(
        self, utterances: Sequence[Utterance], advance: Callable[[int], None], start: "Aligner | None" = None
    ) -> None:
        """Fit from a flat start, or from the alignments of `start`, an aligner of the same symbols.

        `advance(1)` is called after each of the `ROUNDS`.
        """
        chains = [self._chain(utterance.phones) for utterance in utterances]
        if start is None:
            classes = [_flat_start(*pair) for pair in zip(utterances, chains, strict=True)]
        else:
            classes = [start.align(utterance).classes for utterance in utterances]
        adapted = list(utterances)
        trusted = list(range(len(utterances)))
        for number in range(ROUNDS):
            features = np.concatenate([adapted[index].features for index in trusted])
            frame_classes = np.concatenate([classes[index] for index in trusted])
            self._estimate(features, frame_classes, features.mean(0), PRIOR_FRAMES, number < DIAGONAL_ROUNDS)
            if number >= DIAGONAL_ROUNDS:
                adapted = [self._adapted(*pair) for pair in zip(utterances, classes, strict=True)]
            fits = [self._align(*pair) for pair in zip(adapted, chains, strict=True)]
            classes = [fit.classes for fit in fits]
            if number >= UNFILTERED_ROUNDS:
                trusted = np.flatnonzero(~misfits(fits)).tolist() or trusted
            advance(1)

    def align(self, utterance: Utterance) -> Fit:
        chain = self._chain(utterance.phones)
        fit = self._align(utterance, chain)
        for _ in range(CHANNEL_ROUNDS):
            fit = self._align(self._adapted(utterance, fit.classes), chain)
        return fit

    def _chain(self, phones: Sequence[Phone]) -> _Chain:
        states: list[tuple[int, float, bool, int]] = []
        for index, phone in enumerate(phones):
            if phone.is_pause:
                states.append((SILENCE, WORD_PAUSE_PENALTY if phone.symbol == GAP else 0.0, True, index))
                continue
            first = self._first_class[phone.symbol]
            states.append((first, 0.0, False, index))
            states.append((first + 1, MIDDLE_STATE_BONUS, True, index))
            states.append((first + 2, 0.0, False, index))
        return _Chain(*map(np.array, zip(*states, strict=True)))

    def _transformed(self, means: np.ndarray, features: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """`means` under the affine transform that brings them closest to their frames of speech."""
        inputs = np.column_stack([means / np.sqrt(self._covariance.diagonal()), np.ones(len(means))])
        is_speech = classes != SILENCE
        rows, errors = inputs[classes[is_speech]], features[is_speech] - means[classes[is_speech]]
        ridge = IDENTITY_FRAMES * np.eye(inputs.shape[1])
        return means + inputs @ np.linalg.solve(rows.T @ rows + ridge, rows.T @ errors)

    def _estimate(
        self, features: np.ndarray, classes: np.ndarray, prior: np.ndarray, prior_frames: float, diagonal: bool = False
    ) -> None:
        counts = np.bincount(classes, minlength=self._classes)[:, None]
        sums = np.stack([np.bincount(classes, column, self._classes) for column in features.T], 1)
        means = (sums + prior_frames * prior) / (counts + prior_frames)
        residuals = features - means.astype(np.float32)[classes]
        covariance = residuals.T @ residuals / len(residuals) + 1e-4 * np.eye(features.shape[1])
        self._set_gaussians(means, np.diag(covariance.diagonal()) if diagonal else covariance)

    def _set_gaussians(self, means: np.ndarray, covariance: np.ndarray) -> None:
        # With a shared covariance, the log likelihoods are linear in the features, up to a common term.
        self._means = means.astype(np.float32)
        self._covariance = covariance
        self._precision = np.linalg.inv(covariance).astype(np.float32)
        self._weights = self._precision @ self._means.T
        self._biases = -0.5 * (self._means * self._weights.T).sum(1)

    def _adapted(self, utterance: Utterance, classes: np.ndarray) -> Utterance:
        """Subtract the mean residual under these classes, which is the effect of the microphone and the room."""
        is_speech = classes != SILENCE
        residuals = utterance.features[is_speech] - self._means[classes[is_speech]]
        channel = residuals.sum(0) / (len(residuals) + CHANNEL_PRIOR_FRAMES)
        return utterance._replace(features=utterance.features - channel.astype(np.float32))

    def _align(self, utterance: Utterance, chain: _Chain) -> Fit:
        features, is_loud, _ = utterance
        scores = features @ self._weights + self._biases  # [frames, classes] log likelihoods.
        if not is_loud.all():  # Silence is scored as the corpus's background or as this clip's own.
            background = features[~is_loud].mean(0)
            own = (features - background / 2) @ (self._precision @ background)
            scores[:, SILENCE] = np.maximum(scores[:, SILENCE], np.where(is_loud, -np.inf, own))
        path = best_path(scores, chain.classes, chain.entering, chain.optional)
        if not len(path):
            return Fit(None, _flat_start(utterance, chain), np.inf, len(scores))
        classes = chain.classes[path]
        shortfall = scores.max(1) - scores[np.arange(len(scores)), classes]
        is_speech = (classes != SILENCE) | utterance.is_loud
        durations = np.bincount(chain.phones[path], minlength=len(utterance.phones))
        return Fit(durations, classes, float(shortfall[is_speech].mean()), int(is_speech.sum()))


def misfits(fits: Sequence[Fit]) -> np.ndarray:
    """A mask of the utterances of one speaker that match their transcripts far worse than the rest."""
    mismatches = np.array([fit.mismatch for fit in fits])
    frames = np.array([fit.speech_frames for fit in fits])
    is_aligned = np.isfinite(mismatches)
    if not is_aligned.any():
        return ~is_aligned
    usual = np.median(mismatches[is_aligned])
    excess = (mismatches - usual) * frames / (frames + SPARE_FRAMES)
    deviation = 1.4826 * np.median(np.abs(excess[is_aligned]))  # The median absolute deviation.
    return excess > max(MISFIT_DEVIATIONS * deviation, MIN_MISFIT_NATS)


def _flat_start(utterance: Utterance, chain: _Chain) -> np.ndarray:
    """Each frame's class if the phones' states shared the loud frames equally."""
    spoken = chain.classes[chain.classes != SILENCE]
    loud_so_far = np.cumsum(utterance.is_loud) - 1
    classes = spoken[loud_so_far.clip(0) * len(spoken) // utterance.is_loud.sum()]
    return np.where(utterance.is_loud, classes, SILENCE)
