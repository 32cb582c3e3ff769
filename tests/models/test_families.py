"""Every model family trains, resumes exactly, exports and generates, with no download and no outside data."""

import pytest
import torch
from helpers import assert_same_weights, checkpoint, family_command

import audiotrain

MELODY = "conditioners.melody.use=true"
LORA = ("init_from={trained}", "lora.rank=2")
# The family's command, the changes to it, and the family that the model is stored as.
VARIANTS = {
    "music": ("music", (), "music"),
    "stereo, in parallel": ("music", ("channels=2", "codebooks_pattern.modeling=parallel"), "music"),
    "melody in a prefix": ("music", (MELODY, "conditioners.melody.place=prefix"), "music"),
    "LoRA that adds stereo and melody": ("music", (*LORA, MELODY, "channels=2"), "music"),
    "tts": ("tts", ("speech.ctc_weight=0.5",), "speech"),
    "tts/voice": ("voice", (), "voice"),
    "Parler-TTS": ("parler", (), "parler"),
}


@pytest.mark.parametrize(("command", "changes", "family"), VARIANTS.values(), ids=VARIANTS)
def test_it_trains_resumes_exactly_exports_and_generates(cli, songs, trained, command, changes, family):
    command = [*family_command(command, songs), *(change.format(trained=trained) for change in changes)]
    cli(*command, "run_dir=whole")
    cli(*command, "run_dir=run", "trainer.max_steps=2")
    assert "resuming from step 2" in cli(*command, "run_dir=run")
    assert_same_weights("whole", "run")
    description = checkpoint("run")["audiotrain"]["model"]
    assert (description["audiotrain_format"], description["family"]) == (3, family)

    model, exported = audiotrain.load("run"), audiotrain.load(audiotrain.export("run", "export"))
    options = {"duration": 0.3, "seed": 0} | ({"melody": songs / "5.wav"} if MELODY in changes else {})
    assert torch.equal(model.generate_tokens("abc", **options), exported.generate_tokens("abc", **options))
    samples = exported.generate("abc", **options)
    assert samples.any()
    assert samples.ndim == (2 if "channels=2" in changes else 1)

    undone = {MELODY: "conditioners.melody.use=false", "channels=2": "channels=1"}
    for change in undone.keys() & changes:
        assert "other settings" in cli(*command, "run_dir=run", undone[change], code=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "delays"),
    [
        ("music", ["codebooks_pattern.modeling=parallel"], [0] * 4),
        ("music", ["codebooks_pattern.delay.delays=[0,2,2,5]", "channels=2"], [0, 0, 2, 2, 2, 2, 5, 5]),
        ("music", ["codebooks_pattern.delay.delays=[0,1,2,3,4,5,6,7]", "channels=2"], list(range(8))),
        ("tts", ["codebooks_pattern.delay.delays=[1,0,1,1]"], [1, 0, 1, 1]),
        ("voice", ["codebooks_pattern.modeling=delay"], list(range(21))),
        ("parler", ["codebooks_pattern.modeling=parallel"], None),
    ],
)
def test_the_codebook_pattern_is_chosen_by_the_config_and_stored(cli, songs, family, changes, delays):
    cli(*family_command(family, songs), "run_dir=run", "optim.steps=1", *changes)
    model = audiotrain.load("run")
    assert list(model.lm.delay_pattern.delays) == (delays or [0] * model.lm.codebooks)
    assert model.generate("abc", duration=0.2).any()
    if family == "parler":
        assert "codebooks_pattern" in cli("export", "run", "out", "--format", "transformers", code=2)
