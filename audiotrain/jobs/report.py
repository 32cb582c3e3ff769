"""Writing a run's report."""

from pathlib import Path

from audiotrain.files import StrPath, write_text
from audiotrain.report.page import render
from audiotrain.runs.checkpoints import Which
from audiotrain.runs.folder import RunFolder


def report(run: StrPath, out: StrPath | None = None, *, checkpoint: Which = None) -> Path:
    """Write one self-contained HTML page about a run, finished or not, and return its path.

    The page goes into the run's folder unless `out` names a file. With `checkpoint` ("best", "last" or a step), it
    shows the run as of that checkpoint.
    """
    folder = RunFolder.existing(Path(run).expanduser())
    step = None if checkpoint is None else folder.choose_step(checkpoint)
    settings = folder.config_file.read_text(encoding="utf-8")
    page = render(folder.path, list(folder.records()), settings, step)
    target = Path(out).expanduser() if out else folder.report
    write_text(target, page.encode(errors="replace").decode())  # File names need not be valid text.
    return target
