"""Growing a trained model's tables for new symbols and label values. Old rows keep their places and values."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn

from audiotrain.model.conditioners.conditioner import Conditioner
from audiotrain.model.conditioners.prompts import PromptEncoder
from audiotrain.model.lm import LanguageModel


@torch.no_grad()
def grow_vocabulary(conditioner: Conditioner, texts: Iterable[str]) -> list[str]:
    """Returns the symbols or words that were added: none where the vocabulary is fixed, as T5's is."""
    if conditioner.text is None:
        return []
    added = conditioner.text.grow(texts)
    conditioner.encode_prompts = PromptEncoder(conditioner.text, conditioner.labels)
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
    conditioner.encode_prompts = PromptEncoder(conditioner.text, conditioner.labels)
    return added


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
