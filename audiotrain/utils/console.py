"""Terminal output: messages, warnings and progress bars. Every line is escaped, since it may hold user data."""

import functools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from audiotrain.utils.errors import UserError, first_line, printable, shell_command
from audiotrain.utils.files import append_text, writing

SECONDS_BETWEEN_LINES = 10.0
_muted = False
_collected_warnings: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def mute() -> None:
    """Silence this process for good. Every rank but the first does this."""
    global _muted
    _muted = True


@contextmanager
def muted() -> Iterator[None]:
    """Silence this process during the block."""
    global _muted
    was_muted = _muted
    _muted = True
    try:
        yield
    finally:
        _muted = was_muted


def is_muted() -> bool:
    return _muted


def info(line: str = "") -> None:
    """Print a line of ordinary output."""
    if not _muted:
        write(printable(line) + "\n")


def write(text: str) -> None:
    """Print text to standard output without escaping it."""
    with writing("to standard output"):
        print(text, end="", flush=True)


def info_lines(text: str) -> None:
    """Print several lines. The caller must have passed any user data in them through `printable`."""
    for line in text.splitlines():
        info(line)


def print_next_command(*arguments: str) -> None:
    """Suggest a command, ready to be pasted."""
    info("Next: " + shell_command(["python", "-m", "audiotrain", *arguments]))


def warn(line: str) -> None:
    """Print a warning to standard error, as "Note: ..."."""
    collected = _collected_warnings.get()
    if collected is not None:
        collected.append(printable(line))
    elif not _muted:
        print(f"Note: {printable(line)}", file=sys.stderr, flush=True)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Collect this thread's warnings in a list instead of printing them, as the server does for its clients."""
    notes: list[str] = []
    token = _collected_warnings.set(notes)
    try:
        yield notes
    finally:
        _collected_warnings.reset(token)


@contextmanager
def distinct_warnings(seen: set[str]) -> Iterator[None]:
    """Hold the block's warnings until it ends, and then give those that are not in `seen`, adding them to it."""
    lines: list[str] = []
    try:
        with collect_warnings() as lines:
            yield
    finally:
        for line in lines:
            if line not in seen:
                seen.add(line)
                warn(line)


@functools.cache
def warn_once(line: str) -> None:
    """As `warn`, but each distinct line is printed only once in a process."""
    warn(line)


def print_error(error: UserError) -> None:
    """Print the error that ended a command."""
    lines = [printable(str(line)) for line in error.args]
    print("Error: " + "\n".join(lines), file=sys.stderr, flush=True)


def warn_exception(error: BaseException, line: str) -> None:
    """Warn of a non-fatal error. Its traceback is appended to the file that AUDIOTRAIN_TRACEBACKS names, if set."""
    warn(line)
    path = os.environ.get("AUDIOTRAIN_TRACEBACKS")
    if path:
        append_text(Path(path), "".join([f"{line}\n", *traceback.format_exception(error)]))


@contextmanager
def log_errors(failure: str) -> Iterator[None]:
    """Turn any error in the block into a warning. For side jobs of training, such as logging or sampling."""
    try:
        yield
    except Exception as error:
        warn_exception(error, f"{failure}, and training goes on: {first_line(error)}.")


def format_duration(seconds: float) -> str:
    """Format a length of time, such as "12 s" or "2.5 h"."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def size(number_of_bytes: float) -> str:
    """Format a size, such as "7.4 GB" or "320 MB"."""
    for unit, unit_bytes in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        amount = number_of_bytes / unit_bytes
        if amount >= 1:
            return f"{amount:.1f} {unit}" if amount < 100 else f"{amount:.0f} {unit}"
    return f"{number_of_bytes / 1e3:.0f} kB"


def count(number: int, noun: str) -> str:
    """Format a count, such as "1 clip" or "1,200 clips"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


@contextmanager
def progress(title: str, total: float, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount, detail="")`. Progress is a bar on a terminal, and an occasional line in a log file."""
    from rich.console import Console  # Imported here, so that `--help` stays quick.
    from rich.progress import BarColumn, Progress, TextColumn

    done_at_start = done
    started_at = printed_at = time.monotonic()

    def status(detail: str) -> str:
        seconds_left = (time.monotonic() - started_at) * max(total - done, 0) / max(done - done_at_start, 1e-9)
        parts = [f"{min(done / total, 1):4.0%}", detail, f"{format_duration(seconds_left)} left"]
        return "  ".join(filter(None, parts))

    def advance_in_log(amount: int, detail: str = "") -> None:
        nonlocal done, printed_at
        done += amount
        if time.monotonic() - printed_at >= SECONDS_BETWEEN_LINES and not _muted:
            printed_at = time.monotonic()
            print(f"{title} {status(detail)}", file=sys.stderr, flush=True)

    terminal = Console(stderr=True)
    if _muted or not terminal.is_terminal:
        yield advance_in_log
        return

    bar = Progress(
        TextColumn(title, markup=False),
        BarColumn(bar_width=24),
        TextColumn("{task.fields[status]}", markup=False),
        console=terminal,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(title, total=total, completed=done, status="")

    def advance_on_terminal(amount: int, detail: str = "") -> None:
        nonlocal done
        done += amount
        bar.update(task, completed=done, status=status(detail))

    with bar:
        yield advance_on_terminal
