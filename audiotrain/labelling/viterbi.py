"""The likeliest way through a chain of states, from its first frame to its last."""

import numpy as np

from audiotrain.utils.errors import UserError

try:
    import numba
except ImportError as error:
    raise UserError('The aligner needs numba. In a clone, run: pip install ".[voice]"') from error

BEAM = 1024  # States that are followed at once, so that time and memory grow only with the audio's length.


@numba.njit(cache=True, nogil=True)
def best_path(scores: np.ndarray, classes: np.ndarray, entering: np.ndarray, optional: np.ndarray) -> np.ndarray:
    """The state of each frame, or an empty array where no path reaches the end.

    - `scores`, [frames, classes]: log likelihoods.
    - `classes`, [states]: which of those each state emits.
    - `entering`, [states]: what is added to a path that enters the state.
    - `optional`, [states]: whether a path may pass it by. The first and last are, and no two neighbours are.
    """
    frames = len(scores)
    states = len(classes)
    width = min(states, BEAM)
    firsts = np.zeros(frames, np.int64)  # Where the beam starts.
    moves = np.zeros((frames, width), np.int8)  # How many states back the best way into each came from.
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
