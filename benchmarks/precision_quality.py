"""What narrower weights do to a trained music run's predictions, on its own validation clips and captions.

    python benchmarks/precision_quality.py RUN

Each clip is read step by step, as in generating. The loss is without guidance, and the divergence is from float32.
"""

import sys

import torch
from torch import Tensor

import audiotrain
from audiotrain.data.batches import Batch
from audiotrain.models.base import AudioLM
from audiotrain.nn import cpu_step
from audiotrain.nn.decoding import Stepper
from audiotrain.utils import console

PRECISIONS = {"float32": "float32", "int16": "auto", "bfloat16": "bfloat16", "int8": "int8"}  # As `load` names them.


def log_probabilities(model: AudioLM, batch: Batch, guidance: float) -> Tensor:
    """[real tokens, V]"""
    lm = model.lm
    inputs = lm._delayed_inputs(batch.tokens)
    stepper = Stepper(lm, model.conditioner(batch.conditions).in_precision(lm.dtype), inputs.shape[2])
    logits = torch.stack([stepper.guided_logits(step, guidance) for step in inputs.split(1, 2)], 2)
    return lm.delay_pattern.undo(logits)[batch.tokens != lm.padding_token].log_softmax(1)


@torch.no_grad()
def main(run: str) -> None:
    cpu_step.MIN_INT16_WEIGHTS = 0  # So that a small model is rounded as a large one is.
    with console.muted():
        batches = list(
            audiotrain.build(overrides={"run_dir": run}, config_dir=run, config_name="config").datamodule.validation()
        )
    print(f"{'weights':10}{'loss':>10}{'divergence':>12}{'with guidance':>15}{'same likeliest':>16}")
    exact = None
    for name, precision in PRECISIONS.items():
        model = audiotrain.load(run, device="cpu", precision=precision)
        plain, guided = (
            torch.cat([log_probabilities(model, batch, guidance) for batch in batches])
            for guidance in (1, model.sampling.guidance)
        )
        exact = exact or (plain, guided)
        targets = torch.cat([batch.tokens[batch.tokens != model.lm.padding_token] for batch in batches])
        loss = -plain.gather(1, targets[:, None]).mean()
        divergences = [(p.exp() * (p - q)).sum(1).mean() for p, q in zip(exact, (plain, guided), strict=True)]
        same = (plain.argmax(1) == exact[0].argmax(1)).float().mean()
        print(f"{name:10}{loss:10.5f}{divergences[0]:12.1e}{divergences[1]:15.1e}{same:16.2%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
