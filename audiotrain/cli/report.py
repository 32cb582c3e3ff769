"""`report RUN`: one HTML page to send to a colleague."""

import argparse
from pathlib import Path

from audiotrain.errors import UserError
from audiotrain.files import write_text
from audiotrain.garbage_collection import importing_libraries


def main(argv: list[str]) -> None:
    description = "Write one self-contained page with a run's losses, samples, metrics, timing and data."
    parser = argparse.ArgumentParser(prog="python -m audiotrain report", description=description)
    parser.add_argument("run", metavar="RUN", help="a run folder, finished or not")
    parser.add_argument("--out", metavar="FILE", help="by default RUN/report.html")
    args = parser.parse_args(argv)
    run = Path(args.run).expanduser()
    if not (run / "config.yaml").is_file():
        raise UserError(f"{run} is not a run folder: it has no config.yaml. Give one such as runs/musicgen-mini-demo.")

    with importing_libraries():
        from audiotrain.report.page import render
        from audiotrain.runs.folder import RunFolder

    out = Path(args.out).expanduser() if args.out else run / "report.html"
    page = render(run, list(RunFolder(run).records()), (run / "config.yaml").read_text(encoding="utf-8"))
    write_text(out, page.encode(errors="replace").decode())  # File names need not be valid text.
    print(f"Wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
