"""What a person sees: plain lines, notes and progress bars."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from audiotrain.errors import first_line

SECONDS_BETWEEN_LINES = 10.0
_muted = False


def mute() -> None:
    """Silence this process, so that several ranks speak with one voice."""
    global _muted
    _muted = True


@contextmanager
def muted() -> Iterator[None]:
    """Silence this process for a while."""
    global _muted
    before = _muted
    _muted = True
    try:
        yield
    finally:
        _muted = before


def say(line: str = "") -> None:
    if not _muted:
        print(line, flush=True)


def note(line: str) -> None:
    """Something was not done as asked, or deserves a look."""
    if not _muted:
        print(f"Note: {line}", file=sys.stderr, flush=True)


def carry_on(error: BaseException, line: str) -> None:
    """Note an error that does not end the job. Its traceback goes to the file that AUDIOTRAIN_TRACEBACKS names."""
    note(line)
    path = os.environ.get("AUDIOTRAIN_TRACEBACKS")
    if path:
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
            print(line, file=file)
            traceback.print_exception(error, file=file)


@contextmanager
def not_worth_a_run(failure: str) -> Iterator[None]:
    """Report any error in a side job, such as logging or sampling, and carry on."""
    try:
        yield
    except Exception as error:
        carry_on(error, f"{failure}, and training goes on: {first_line(error)}.")


def span(seconds: float) -> str:
    """A length of time in the unit that suits it."""
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(amount, detail="")`. It draws a bar on a terminal, and prints a line now and then in a log."""
    terminal = Console(stderr=True)
    live = terminal.is_terminal and not _muted
    bar = Progress(
        TextColumn(title),
        BarColumn(bar_width=24),
        TextColumn("{task.fields[status]}", markup=False),
        console=terminal,
        disable=not live,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(title, total=total, completed=done, status="")
    began = printed = time.monotonic()
    done_before = done

    def advance(amount: int, detail: str = "") -> None:
        nonlocal done, printed
        done += amount
        now = time.monotonic()
        left = (now - began) * max(total - done, 0) / max(done - done_before, 1e-9)
        status = "  ".join(filter(None, [f"{min(done / total, 1):4.0%}", detail, f"{span(left)} left"]))
        if live:
            bar.update(task, completed=done, status=status)
        elif now - printed >= SECONDS_BETWEEN_LINES and not _muted:
            printed = now
            print(f"{title} {status}", file=sys.stderr, flush=True)

    if live:
        with bar:
            yield advance
    else:
        yield advance
