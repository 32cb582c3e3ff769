"""`doctor [KEY=VALUE ...]`: try a job before it is paid for."""

import argparse
import json
from typing import TYPE_CHECKING

from audiotrain.cli.starting import importing_torch, sigterm_as_ctrl_c
from audiotrain.utils import console
from audiotrain.utils.errors import UserError, listing

if TYPE_CHECKING:
    from audiotrain.commands.doctor.findings import Finding


def main(argv: list[str]) -> None:
    args = _parser().parse_intermixed_args(argv)
    with importing_torch():
        from audiotrain.commands.doctor.examination import doctor
        from audiotrain.training.host import keep_freed_memory

    keep_freed_memory()  # As training does, or its steps would be timed too slow.
    with sigterm_as_ctrl_c():
        diagnosis = doctor(
            overrides=args.overrides,
            config_dir=args.config_dir,
            config_name=args.config_name,
            on_finding=None if args.json else _say,
        )

    if args.json:
        console.write(json.dumps(diagnosis.as_json()) + "\n")
    elif diagnosis.estimate:
        console.info_lines(f"\n{diagnosis.estimate}")
    if not diagnosis.ok:
        failed = dict.fromkeys(finding.name for finding in diagnosis.failures)
        raise UserError(f"The job is not ready. What failed: {listing(failed)}.")


def _say(finding: "Finding") -> None:
    console.info_lines(str(finding))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m audiotrain doctor",
        description="Try a training command: a few real steps, saving and resuming, generating, and each fast path "
        "beside its plain one. It estimates the whole job's time, memory and disk, and leaves no run behind. "
        "Exits 0 if nothing failed.",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as in training; with none, the demo")
    parser.add_argument("--json", action="store_true", help="print the findings and the estimate as JSON")
    parser.add_argument("--config-dir", "-cd", metavar="FOLDER", help="also look for configs here")
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="start from this file of that folder")
    return parser
