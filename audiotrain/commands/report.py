"""Writing a run's report."""

from pathlib import Path

from audiotrain.checkpoints.folder import RunFolder
from audiotrain.checkpoints.reading import Which
from audiotrain.report.page import render
from audiotrain.utils.destinations import check_file
from audiotrain.utils.errors import UserError, without_credentials
from audiotrain.utils.files import StrPath, write_bytes
from audiotrain.utils.ours import is_report, with_checksum


def report(run: StrPath, out: StrPath | None = None, *, checkpoint: Which = None, overwrite: bool = False) -> Path:
    """Write one self-contained HTML page about a run, finished or not, and return its path.

    The page goes into the run's folder unless `out` names a file. With `checkpoint` ("best", "last" or a step), it
    shows the run as of that checkpoint. A file other than an unedited report is replaced only with `overwrite`.
    """
    folder = RunFolder.existing(Path(run).expanduser())
    target = Path(out).expanduser() if out else folder.report
    check_file(target, is_report, overwrite)
    is_in_run = target.resolve().is_relative_to(folder.path.resolve())
    if is_in_run and target.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{target} could be taken for one of the run's own files. End its name in .html.")

    step = None if checkpoint is None else folder.choose_step(checkpoint)
    settings = without_credentials(folder.config_file.read_text(encoding="utf-8", errors="replace"))
    page = render(folder.path, list(folder.records()), settings, step)
    write_bytes(target, with_checksum(f"{page}\n".encode(errors="backslashreplace")))
    return target
