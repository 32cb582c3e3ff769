import numpy as np
import pytest
import scipy.linalg
import torch

from audiotrain.corpus import demo
from audiotrain.metrics.music import Scorer, frechet


def tunes(instrument, seeds):
    return [demo.tune(instrument, "D", 120, np.random.default_rng(seed))[:32000] for seed in seeds]


def test_the_frechet_distance_equals_the_textbook_formula():
    a, b = torch.randn(2, 60, 5, dtype=torch.double, generator=torch.manual_seed(0))
    b = b @ torch.rand(5, 5, dtype=torch.double) + 1
    p, q = a.T.cov().numpy(), b.T.cov().numpy()
    expected = float((a.mean(0) - b.mean(0)).square().sum()) + np.trace(p + q - 2 * scipy.linalg.sqrtm(p @ q).real)
    assert frechet(a, b) == pytest.approx(expected)
    assert frechet(a[:3], a[:3]) == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_whispers_encoder_puts_one_instrument_nearer_to_itself_than_to_another():
    scorer = Scorer("openai/whisper-tiny", torch.device("cpu"))
    sets = (tunes("flute", [0, 1, 2]), tunes("flute", [3, 4, 5]), tunes("organ", [0, 1, 2]))
    flutes, more_flutes, organs = (scorer.audio(sounds, 32000) for sounds in sets)
    assert frechet(flutes, more_flutes) < frechet(flutes, organs)


def test_clap_embeddings_give_transformers_own_similarity(clap_folder):
    import soxr
    from transformers import ClapModel, ClapProcessor

    scorer = Scorer(str(clap_folder), torch.device("cpu"))
    sounds = tunes("flute", [0, 1])
    texts = ["a flute", "loud drums"]
    resampled = [soxr.resample(sound, 32000, 48000) for sound in sounds]
    processor = ClapProcessor.from_pretrained(clap_folder)
    inputs = {
        **processor(audio=resampled, sampling_rate=48000, return_tensors="pt"),
        **processor(text=texts, padding=True, return_tensors="pt"),
    }
    theirs = ClapModel.from_pretrained(clap_folder)(**inputs)
    ours = scorer.audio(sounds, 32000) @ scorer.text(texts).T
    torch.testing.assert_close(ours.float(), theirs.audio_embeds @ theirs.text_embeds.T, atol=1e-5, rtol=0)
