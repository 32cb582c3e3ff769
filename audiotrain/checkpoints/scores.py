"""An evaluation's results as one flat table of numbers, as logs and model cards hold them."""

from typing import Any

ROWS = {"real": "real audio", "codec": "codec round trip", "model": "model"}


def flat_scores(results: dict[str, Any]) -> dict[str, float]:
    """Such as {"model/wer": 0.1, "real/perplexity_1": 20}. A list has a value for each codebook."""
    scores: dict[str, float] = {}
    for row in ROWS:
        for measure, value in results[row].items():
            if isinstance(value, list):
                for codebook, score in enumerate(value, 1):
                    scores[f"{row}/{measure}_{codebook}"] = score
            else:
                scores[f"{row}/{measure}"] = value
    return scores
