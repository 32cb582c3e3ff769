"""One thread makes all the sound. It always works for the listener who will run out first, and batches others in."""

import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from audiotrain.audio.encoding import Encoder
from audiotrain.models.base import AudioLM
from audiotrain.models.takes import Round, Take
from audiotrain.serve.refusals import Refusal
from audiotrain.utils import console
from audiotrain.utils.errors import UserError

GATHERING_SECONDS = 0.01  # How long the first request to an idle server waits for others to batch with.
PATIENCE_SECONDS = 1.0  # How long one to a busy server waits for the batch in hand to end.
SIGNAL_SECONDS = 0.5


@dataclass(eq=False)
class EvaluationASR:
    """One request. Its callables run in the scheduler's thread, since neither models nor eSpeak may be shared."""

    model: AudioLM
    make_take: Callable[[], Take]
    encoder: Encoder
    deliver: Callable[[bytes | Exception | None], object]  # None is the end.
    notes: list[str] = field(default_factory=list)
    seconds_made: float = 0.0
    runs_out_at: float = field(default_factory=time.monotonic)
    is_done: bool = False  # Or has left.
    take: Take | None = None
    round: "_Round | None" = None

    def release(self) -> None:
        """Megabytes hang on these, and cycles would keep them until the garbage collector's rare full pass."""
        self.take = None
        self.round = None
        self.encoder.close()


@dataclass
class _Round:
    steps: Round
    listeners: dict[Take, EvaluationASR]


class Scheduler:
    def __init__(self, max_requests: int, batch_size: int) -> None:
        self._max_requests = max_requests
        self._batch_size = batch_size
        self._listeners: list[EvaluationASR] = []  # Until their responses end, for those hold memory too.
        self._left: list[EvaluationASR] = []
        self._changed = threading.Condition()
        self._is_stopping = False
        self.largest_batch = 0
        self.seconds_made = 0.0

    @property
    def requests(self) -> int:
        return len(self._listeners)

    def check_room(self) -> None:
        if self.requests >= self._max_requests:
            message = f"The server is busy with its limit of {self._max_requests} requests. Try again in a moment."
            raise Refusal(429, message, "rate_limit_exceeded")

    def add(self, listener: EvaluationASR) -> None:
        with self._changed:
            self.check_room()
            self._listeners.append(listener)
            self._changed.notify()

    def remove(self, listener: EvaluationASR) -> None:
        with self._changed:
            listener.is_done = True
            self._listeners.remove(listener)
            self._left.append(listener)

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def _waiting(self) -> list[EvaluationASR]:
        with self._changed:
            return [listener for listener in self._listeners if not listener.is_done]

    def work(self) -> None:
        """Until `stop`. Call it in the thread that loaded the models, or a second set of torch threads slows it."""
        while not self._is_stopping:
            while self._left:
                self._left.pop().release()
            if self._waiting():
                self._step()
                continue
            with self._changed:
                # Signals are handled only in this thread, and may not wake it.
                has_work = self._changed.wait_for(lambda: self._waiting() or self._is_stopping, SIGNAL_SECONDS)
            if has_work:
                time.sleep(GATHERING_SECONDS)

    def _step(self) -> None:
        for listener in self._waiting():
            if listener.take is None:
                self._begin(listener)
        begun = [listener for listener in self._waiting() if listener.take]
        if not begun:
            return
        begun.sort(key=lambda listener: listener.runs_out_at)
        current = begun[0].round or _round_to_wait_for(begun) or self._new_round(begun)
        try:
            self._advance(current)
        except Exception as error:
            _fail(list(current.listeners.values()), error)

    def _begin(self, listener: EvaluationASR) -> None:
        try:
            with console.collect_warnings() as listener.notes:
                listener.take = listener.make_take()
        except Exception as error:
            _fail([listener], error)

    def _new_round(self, by_urgency: list[EvaluationASR]) -> _Round:
        first = by_urgency[0]
        assert first.take
        batch: dict[Take, EvaluationASR] = {}
        for listener in by_urgency:
            take = listener.take
            fits = take and listener.model is first.model and take.batch_key == first.take.batch_key
            if take and fits and not listener.round and len(batch) < self._batch_size:
                batch[take] = listener
        new = _Round(first.model.perform(list(batch)), batch)
        for listener in batch.values():
            listener.round = new
        self.largest_batch = max(self.largest_batch, len(batch))
        return new

    def _advance(self, current: _Round) -> None:
        step = next(current.steps, None)
        if step is None:
            for listener in current.listeners.values():
                listener.round = None
            return
        take, samples = step
        listener = current.listeners[take]
        if listener.is_done:
            return
        if samples.size:
            self._send(listener, samples)
        if take.finished:
            listener.is_done = True
            listener.deliver(listener.encoder.finish())
            listener.deliver(None)

    def _send(self, listener: EvaluationASR, samples: np.ndarray) -> None:
        seconds = samples.shape[-1] / listener.model.sample_rate
        self.seconds_made += seconds
        listener.seconds_made += seconds
        listener.runs_out_at = max(listener.runs_out_at, time.monotonic()) + seconds
        listener.deliver(listener.encoder.add(samples))


def _round_to_wait_for(by_urgency: list[EvaluationASR]) -> _Round | None:
    """Eight rows cost little more than one, so it pays to let a round end and take its listeners along."""
    first = by_urgency[0]
    if time.monotonic() > first.runs_out_at + PATIENCE_SECONDS:
        return None
    return next((other.round for other in by_urgency if other.round and other.model is first.model), None)


def _fail(listeners: list[EvaluationASR], error: Exception) -> None:
    if not isinstance(error, UserError | Refusal):
        traceback.print_exception(error)
    for listener in listeners:
        if not listener.is_done:
            listener.is_done = True
            listener.deliver(error.with_traceback(None))
