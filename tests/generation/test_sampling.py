import math

import pytest
import torch

from audiotrain.errors import UserError
from audiotrain.generation.sampling import Sampling, sample


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(top_k=0), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(top_k=2), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(top_p=0.8), [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
        (Sampling(top_p=0.01), [0, 1, 0, 0]),
        (Sampling(temperature=0.5), [0.029, 0.725, 0.065, 0.181]),
    ],
)
def test_sampling_draws_with_the_right_probabilities(sampling, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, 4)
    counts = sample(logits, sampling, torch.Generator().manual_seed(0)).bincount(minlength=4)
    assert (counts / 20_000).tolist() == pytest.approx(expected, abs=0.012)
    assert (counts == 0).tolist() == [probability == 0 for probability in expected]


@pytest.mark.parametrize(("name", "value"), [("temperature", -1), ("top_k", "9"), ("top_p", 2), ("guidance", math.inf)])
def test_a_setting_out_of_range_is_named(name, value):
    with pytest.raises(UserError, match=f"{name} must be .* not {value}"):
        Sampling(**{name: value})
