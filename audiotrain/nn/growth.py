"""Growing a trained model's tables for new symbols, labels and channels. Old rows keep their places and values."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from audiotrain.nn.conditioners.conditioner import Conditioner
from audiotrain.nn.delay import DelayPattern
from audiotrain.nn.lm import LanguageModel


@torch.no_grad()
def grow_vocabulary(conditioner: Conditioner, texts: Iterable[str]) -> list[str]:
    """Returns the symbols or words that were added: none where the vocabulary is fixed, as T5's is."""
    if conditioner.text is None:
        return []
    added = conditioner.text.grow(texts)
    conditioner.encode_prompts = conditioner.prompt_encoder()
    return added


@torch.no_grad()
def grow_labels(conditioner: Conditioner, labels: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Returns the values that were added. Each starts as the mean of the old ones, or as zeros in a new table."""
    added = {}
    for name, values in labels.items():
        if name not in conditioner.labels:
            conditioner.labels[name] = []
            conditioner.tables.append(nn.Embedding(0, conditioner.dim))
        new_values = sorted(set(values) - set(conditioner.labels[name]))
        if new_values:
            index = list(conditioner.labels).index(name)
            conditioner.tables[index] = _with_mean_rows(conditioner.tables[index], len(new_values))
            conditioner.labels[name] += new_values
            added[name] = new_values
    conditioner.encode_prompts = conditioner.prompt_encoder()
    return added


@torch.no_grad()
def grow_to_stereo(lm: LanguageModel) -> None:
    """Give each channel a copy of every table and head. On equal channels it then predicts what it did in mono."""

    def for_both_channels(weight: torch.Tensor) -> nn.Parameter:
        by_stream = weight.unflatten(0, (lm.codebooks, -1))
        return nn.Parameter(by_stream.repeat_interleave(2, 0).flatten(0, 1))

    lm.embedding = nn.Embedding.from_pretrained(for_both_channels(lm.embedding.weight / 2), freeze=False)
    lm.heads.weight = for_both_channels(lm.heads.weight)
    lm.heads.out_features *= 2
    lm.codebooks *= 2
    lm.delay_pattern = DelayPattern(tuple(delay for delay in lm.delay_pattern.delays for _ in range(2)))


@torch.no_grad()
def resize_ctc(lm: LanguageModel, symbols: int) -> None:
    """Make, grow or, for 0, remove the CTC head. Its blank stays last."""
    old_head = getattr(lm, "ctc", None)
    old_symbols = lm.ctc_symbols
    if old_head is not None:
        del lm.ctc
    lm.ctc_symbols = symbols
    if not symbols:
        return

    lm.ctc = nn.Linear(lm.config.dim, symbols + 1)
    if old_head is None:
        return
    for new, old in zip(lm.ctc.parameters(), old_head.parameters(), strict=True):
        new[:old_symbols] = old[:old_symbols]
        new[-1] = old[-1]


def _with_mean_rows(table: nn.Module, count: int) -> nn.Embedding:
    rows = table.get_parameter("weight")
    mean = rows.sum(0) / max(len(rows), 1)
    return nn.Embedding.from_pretrained(torch.cat([rows, mean.expand(count, -1)]), freeze=False)
