"""Growing a trained model's tables for new symbols and label values. Old rows keep their places and values."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from audiotrain.model.conditioner import Conditioner, PromptEncoder
from audiotrain.model.lm import LanguageModel
from audiotrain.model.text_encoders import BuiltinEncoder, TranscriptEncoder
from audiotrain.text.tokenizers import BYTES, CharacterTokenizer, WordTokenizer

MOST_NEW_WORDS = 8192


@torch.no_grad()
def grow_vocabulary(conditioner: Conditioner, texts: Iterable[str]) -> list[str]:
    """Returns the symbols or words that were added. T5's vocabulary is fixed."""
    text = conditioner.text
    if isinstance(text, TranscriptEncoder):
        old = text.tokenizer.symbols
        new = sorted({symbol for one in texts for symbol in one} - set(old))
        text.tokenizer = CharacterTokenizer(old + new)
    elif isinstance(text, BuiltinEncoder):
        old, known = text.tokenizer.vocabulary, set(text.tokenizer.vocabulary)
        new = [word for word in WordTokenizer.fit(texts, MOST_NEW_WORDS).vocabulary if word not in known]
        text.tokenizer = WordTokenizer(old + new)
    else:
        return []
    rows = torch.randn(len(new), text.dim)
    for row, symbol in zip(rows, new, strict=True):
        if (plain := unicodedata.normalize("NFD", symbol)[0]) in old and len(symbol) == 1:  # č starts near c.
            row.lerp_(text.embedding.weight[BYTES + old.index(plain)], 0.8)
    text.embedding = _extended(text.embedding.weight, rows)
    conditioner.encode_prompts = PromptEncoder(text, conditioner.labels)
    return new


@torch.no_grad()
def grow_labels(conditioner: Conditioner, labels: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Returns the values that were added. Each starts as the mean of the old ones, or as zeros in a new table."""
    added = {}
    for name, values in labels.items():
        if name not in conditioner.labels:
            conditioner.labels[name] = []
            conditioner.tables.append(nn.Embedding(0, conditioner.dim))
        if new := sorted(set(values) - set(conditioner.labels[name])):
            place = list(conditioner.labels).index(name)
            old = conditioner.tables[place].get_parameter("weight")
            conditioner.tables[place] = _extended(old, (old.sum(0) / max(len(old), 1)).expand(len(new), -1))
            conditioner.labels[name] += new
            added[name] = new
    conditioner.encode_prompts = PromptEncoder(conditioner.text, conditioner.labels)
    return added


@torch.no_grad()
def resize_ctc(lm: LanguageModel, symbols: int) -> None:
    """Make, grow or, for 0, remove the CTC head. Its blank stays last."""
    old, kept = getattr(lm, "ctc", None), lm.ctc_symbols
    if old is not None:
        del lm.ctc
    if symbols:
        lm.ctc = nn.Linear(lm.config.dim, symbols + 1)
        for new, former in zip(lm.ctc.parameters(), old.parameters() if old else (), strict=False):
            new[:kept], new[-1] = former[:kept], former[-1]
    lm.ctc_symbols = symbols


def _extended(old: Tensor, rows: Tensor) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.cat([old, rows]), freeze=False)
