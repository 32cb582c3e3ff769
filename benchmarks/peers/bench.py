"""`make bench`: audiotrain beside AudioCraft, transformers and Piper, and alone. docs/performance.md has the method."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from alone import Alone
from beside_peers import BesidePeers
from runner import HERE, Runner
from work import Result, Rows

# The methods of the two classes.
BESIDE_PEERS = [
    *("lm_tiny", "generate_tiny", "generate_small", "generate_magnet", "speak", "job_tiny_1_pass", "job_tiny"),
    *("step_small", "step_magnet", "step_codec", "step_by_length"),
]
ALONE = ["first_step", "first_sound", "busy_neighbour", "finetune_small"]
ON_REQUEST = ["time_to_loss"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", required=True, help="a folder of real songs")
    parser.add_argument("--voice", help="transcribed English speech; by default asterisk-en, beside the songs")
    parser.add_argument("--peers", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--only", nargs="+", choices=BESIDE_PEERS + ALONE + ON_REQUEST, default=BESIDE_PEERS + ALONE)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--loss-steps", type=int, default=600, help="the length of both recipes in time_to_loss")
    parser.add_argument("--keep", type=Path, help="a folder to keep the prepared models in, for another time")
    return parser.parse_args()


def measured_on() -> Result:
    commit = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=HERE, capture_output=True, text=True)
    processor = torch.cpu.get_capabilities().get("cpu_name")
    return {"commit": commit.stdout.strip(), "processor": processor, "threads": torch.get_num_threads()}


def line_of(title: str, row: Result) -> str:
    if "ratio" in row:
        return f"{title:24}{row['ours']:9.3f} s{row['peer']:10.3f} s{row['ratio']:7.2f} x"
    return f"{title:24} {json.dumps(row)}"


def main() -> None:
    args = parse_arguments()
    voice = args.voice or str(Path(args.data).parent / "asterisk-en")
    report: Rows = {"measured_on": measured_on()}
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        runner = Runner(folder.absolute(), args.peers.absolute())
        runner.prepare(args.data, with_models=args.only != ["step_codec"])
        beside_peers = BesidePeers(runner, args.rounds, voice)
        alone = Alone(runner, args.rounds, voice, args.data, args.loss_steps)
        for name in args.only:
            benchmark = getattr(beside_peers if name in BESIDE_PEERS else alone, name)
            for title, row in benchmark().items():
                report[title] = row
                print(line_of(title, row), flush=True)
            args.out.write_text(json.dumps(report, indent=2) + "\n")  # After each, in case a later one fails.


if __name__ == "__main__":
    main()
