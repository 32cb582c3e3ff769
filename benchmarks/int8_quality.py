"""What int8 weights do to a trained music run's predictions, on its own validation clips and captions.

python benchmarks/int8_quality.py RUN
"""

import json
import sys

import torch

import audiotrain
from audiotrain.nn import kernels
from audiotrain.utils import console

PRECISIONS = ("float32", "int8")


@torch.no_grad()
def main(run: str) -> None:
    with console.muted():
        job = audiotrain.build(overrides={"run_dir": run}, config_dir=run, config_name="config")
    models = {precision: audiotrain.load(run, device="cpu", precision=precision) for precision in PRECISIONS}
    kernels.MAX_INT8_ROWS = sys.maxsize  # So that whole segments go through the kernel that decoding uses.

    totals = dict.fromkeys(["float32_loss", "int8_loss", "divergence", "same_likeliest_token"], 0.0)
    tokens = 0
    for batch in job.datamodule.validation():
        is_real = batch.tokens != models["float32"].lm.padding_token
        log_probabilities = {}
        for precision, model in models.items():
            logits = model.lm.teacher_forced_logits(batch.tokens, model.conditioner(batch.conditions))[is_real]
            log_probabilities[precision] = logits.log_softmax(1)
            totals[f"{precision}_loss"] -= float(logits.log_softmax(1).gather(1, batch.tokens[is_real][:, None]).sum())
        exact, rounded = log_probabilities.values()
        totals["divergence"] += float((exact.exp() * (exact - rounded)).sum())
        totals["same_likeliest_token"] += float((exact.argmax(1) == rounded.argmax(1)).sum())
        tokens += int(is_real.sum())
    print(json.dumps({"step": job.step, "tokens": tokens} | {name: total / tokens for name, total in totals.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
