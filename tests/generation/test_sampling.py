import math

import pytest
import torch

from audiotrain.nn.sampling import Sampling, sample
from audiotrain.utils.errors import UserError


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


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": 4}, {"top_p": 0.99}])
def test_a_low_temperature_sharpens_what_comes_next_but_not_the_chance_of_holding(options):
    logits = torch.tensor([0.6, 0.2, 0.15, 0.05]).log().expand(40_000, -1)
    held = torch.tensor([0, 1, 9]).expand(40_000, -1)
    sampling = Sampling(temperature=0.5, **options)
    shares = sample(logits, sampling, torch.manual_seed(0), held).bincount(minlength=4) / 40_000
    last_two = [0.2, 0.0] if "top_p" in options else [0.18, 0.02]
    assert shares.tolist() == pytest.approx([0.72, 0.08, *last_two], abs=0.01)
    assert (sample(logits, sampling, torch.manual_seed(0)) < 2).float().mean() > 0.93


def test_one_candidate_is_taken_whether_or_not_it_is_held():
    logits = torch.tensor([[0.0, 3.0, 1.0]]).expand(2, -1)
    held = torch.tensor([[1], [0]])
    assert sample(logits, Sampling(temperature=0.1, top_k=1), torch.manual_seed(0), held).tolist() == [1, 1]
