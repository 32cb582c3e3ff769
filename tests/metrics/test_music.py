import numpy as np
import pytest
import scipy.linalg
import torch

from audiotrain.corpus import demo
from audiotrain.metrics import musical
from audiotrain.metrics.music import Scorer, copied_shares, frechet


def test_copying_is_found_despite_slips_and_never_in_silence_or_new_music():
    rng = np.random.default_rng(0)
    song, new = rng.integers(2048, size=(2, 900))
    song[:200] = 7
    slipped = np.where(np.arange(200) % 9, song[400:600], 0)
    samples = [song[700:900], slipped, np.concatenate([new[:100], song[300:400]]), new[:200], song[:200], song[300:310]]
    assert copied_shares(samples, [new[500:503], song], 50) == pytest.approx([1, 1, 0.55, 0, 0, 0], abs=0.02)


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


@pytest.mark.parametrize(
    ("caption", "scale", "tempo"),
    [
        ("flute, D major, 120 bpm", 2, 120),
        ("in F# minor at 92.5 BPM", 9, 92.5),
        ("B flat major", 10, None),
        ("Am, slow", 0, None),
        ("a hit in A major", 9, None),
        ("A major hit", None, None),
        ("a calm tune", None, None),
    ],
)
def test_key_and_tempo_are_read_from_captions(caption, scale, tempo):
    assert (musical.scale_in_caption(caption), musical.tempo_in_caption(caption)) == (scale, tempo)


def test_key_and_tempo_match_true_captions_and_not_false_ones():
    asked = [("flute", "C", 90), ("piano", "E", 120), ("organ", "A", 150), ("piano", "F", 90)]
    sounds = [np.concatenate([demo.tune(*tune, np.random.default_rng(n)) for n in (1, 2)]) for tune in asked]
    captions = [f"{key} major, {bpm} bpm" for _, key, bpm in asked]
    assert musical.matches(captions, sounds, 32000) == {"key": 1, "tempo": 1}
    assert musical.matches(["Ab major, 100 bpm"] * 4, sounds, 32000) == {"key": 0, "tempo": 0}
