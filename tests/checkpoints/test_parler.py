import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, assert_same_weights, skip_unless_on_the_hub

import audiotrain
from audiotrain.nn.conditioners import Prompt
from audiotrain.utils.errors import UserError

PARLER = ROOT / "tests/stored/parler"
WORDS, DESCRIPTION = "Good morning to you.", "A calm voice."
BRIEF = ("solver=tts", f"init_from={PARLER}", "dataset.batch_size=2", "optim.steps=2", "generate.every_steps=0")


@torch.no_grad()
def assert_computes_what_parler_did(model):
    expected = torch.load(PARLER / "expected.pt", weights_only=True)
    context = model.context(
        [Prompt(WORDS, {"description": DESCRIPTION}), Prompt(WORDS * 2, {"description": WORDS * 2})]
    )
    logits = model.lm(expected["tokens"].repeat(2, 1, 1), context)[0].transpose(0, 1)
    torch.testing.assert_close(logits, expected["logits"], atol=1e-4, rtol=0)
    greedy = expected["greedy"][0, :, :-4]  # Where it is cut off, its last steps have an end in the first streams.
    assert len(greedy.unique()) > 8
    made = model.generate_tokens(WORDS, description=DESCRIPTION, temperature=0)
    assert torch.equal(made[:, : greedy.shape[1]], greedy)
    assert len(expected["codes"].unique()) > 8
    assert torch.equal(model.codec.encode(expected["sound"][0]), expected["codes"])
    torch.testing.assert_close(model.codec.decode(expected["codes"]), expected["decoded"][0], atol=1e-5, rtol=0)


def table_with_descriptions(recordings, describe, rows=None):
    with open(recordings / "metadata.csv") as file:
        clips = list(csv.DictReader(file))[:rows]
    with open("table.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "text", "speaker", "Description"])
        table.writerows(
            [recordings / clip["file_name"], clip["text"], clip["speaker"], describe(clip)] for clip in clips
        )
    return clips


def descriptions_in_batches(*overrides):
    job = audiotrain.build(overrides=[*BRIEF, "run_dir=run", *overrides])
    batches = job.datamodule.batches
    segments = [segment for step in range(20) for segment in batches.segments(step)]
    prompts = [
        batches.source.training_prompt(segment, batches.dropout, np.random.default_rng(0)) for segment in segments
    ]
    return {(s.audio.clip.speaker, prompt.labels["description"]) for s, prompt in zip(segments, prompts, strict=True)}


def test_parlers_files_give_its_own_logits_tokens_and_sound():
    assert_computes_what_parler_did(audiotrain.load(PARLER))


def test_sharded_files_with_fused_heads_and_old_weight_norm_names_load():
    weights = safetensors.torch.load_file(shutil.copytree(PARLER, Path("old")) / "model.safetensors")
    Path("old/model.safetensors").unlink()
    weights["decoder.lm_heads.weight"] = torch.cat([weights.pop(f"decoder.lm_heads.{k}.weight") for k in range(4)])
    index = {}
    for shard, names in enumerate((list(weights)[::2], list(weights)[1::2])):
        old = {
            name.replace("parametrizations.weight.original0", "weight_g").replace(
                "parametrizations.weight.original1", "weight_v"
            ): weights[name]
            for name in names
        }
        safetensors.torch.save_file(old, f"old/{shard}.safetensors")
        index |= dict.fromkeys(old, f"{shard}.safetensors")
    assert any(name.endswith("weight_g") for name in index)
    Path("old/model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert_computes_what_parler_did(audiotrain.load("old"))


@pytest.mark.parametrize("format", ["audiotrain", "transformers"])
def test_an_export_computes_the_same(cli, format):
    cli("export", PARLER, "out", "--format", format)
    assert_computes_what_parler_did(audiotrain.load("out"))


@pytest.mark.slow
def test_the_published_model_says_its_words():
    from audiotrain.metrics.speech import EvaluationASR

    name = "parler-tts/parler-tts-mini-v1"
    skip_unless_on_the_hub(name)
    model = audiotrain.load(name, device="cpu")
    listener = EvaluationASR("openai/whisper-base", "en", model.device)
    assert "good morning" in listener([model.generate(WORDS, seed=0)], model.sample_rate, "Listening")[0].lower()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config["decoder"].update(rope_embeddings=True), "rope_embeddings=True"),
        (lambda config: config["decoder"].update(num_key_value_heads=1), "num_key_value_heads=1"),
        (lambda config: config.update(vocab_size=90714), "another for the description"),
        (lambda config: config["decoder"].update(num_hidden_layers=3), "Cannot load odd"),
        (lambda config: config["decoder"].update(num_hidden_layers=1), "more layers"),
        (lambda config: Path("odd/tokenizer.json").unlink(), "lacks tokenizer.json"),
    ],
)
def test_a_parler_that_cannot_be_used_is_refused_with_the_reason(cli, change, message):
    path = shutil.copytree(PARLER, Path("odd")) / "config.json"
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))
    assert message in cli("generate", "odd", "--text", WORDS, "--out", "a.wav", code=2)


@pytest.mark.slow
def test_a_clip_has_its_own_description_or_else_its_speakers(recordings):
    clips = table_with_descriptions(recordings, lambda clip: "")
    first, second = sorted({clip["speaker"] for clip in clips})
    table_with_descriptions(
        recordings, lambda clip: "Fast." if clip["speaker"] == first and "a" in clip["text"] else ""
    )
    assert descriptions_in_batches("dset=table.csv", "datasource.default_caption=Deep, and slow.") == {
        (first, "Fast."),
        (second, f"This is {second}'s voice. Deep, and slow."),
    }


@pytest.mark.slow
def test_one_speaker_is_never_given_anothers_description_and_exports_keep_both(cli, recordings):
    table_with_descriptions(recordings, lambda clip: "Quick hurries." if clip["speaker"] == "quick" else "")
    cli(*BRIEF, "dset=table.csv", "run_dir=run")
    cli("export", "run", "out", "--format", "transformers")
    plain = audiotrain.load(PARLER).default_caption
    assert audiotrain.load("out").descriptions == {"quick": "Quick hurries.", "slow": f"This is slow's voice. {plain}"}
    assert "Quick hurries." in Path("out/README.md").read_text()


def test_it_reads_text_with_its_capitals_and_with_numbers_in_words():
    assert audiotrain.load(PARLER).symbols(["Ann has 2 cats."]) == ["Ann has two cats."]


def test_a_description_changes_the_speech_and_a_speaker_stands_for_theirs(cli, recordings):
    clips = table_with_descriptions(recordings, lambda clip: f"As {clip['speaker']} speaks.")
    assert "descriptions on" in cli(*BRIEF, "dset=table.csv", "run_dir=run", "generate.every_steps=2")
    speaker = clips[0]["speaker"]
    voices = {
        "a": ("--speaker", speaker),
        "b": ("--description", f"As {speaker} speaks."),
        "c": ("--description", "Loud"),
    }
    for name, voice in voices.items():
        cli("generate", "run", "--text", "abc", "--seed", 1, "--duration", 0.2, "--out", f"{name}.wav", *voice)
    assert Path("a.wav").read_bytes() == Path("b.wav").read_bytes() != Path("c.wav").read_bytes()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"speed": 1.2}, "pace"),
        ({"guidance": 2}, "no guidance"),
        ({"speaker": "Jon"}, "--description"),
        ({"description": " "}, "empty"),
    ],
)
def test_options_that_it_cannot_follow_are_refused(option, message):
    with pytest.raises(UserError, match=message):
        audiotrain.load(PARLER).generate(WORDS, **option)


def test_a_description_is_refused_by_other_models(cli, trained):
    assert "is for speech models" in cli("generate", trained, "--description", "Calm", "--out", "a.wav", code=2)


@pytest.mark.parametrize("lora", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_a_fine_tune_resumes_exactly(cli, recordings, lora):
    command = (*BRIEF, f"dset={recordings}", f"lora.rank={lora}", "optim.steps=4")
    cli(*command, "run_dir=whole")
    cli(*command, "run_dir=parts", "trainer.max_steps=2")
    assert "resuming from step 2" in cli(*command, "run_dir=parts")
    assert_same_weights("whole", "parts")
    assert audiotrain.load("whole").window == audiotrain.load(PARLER).window


@pytest.mark.slow
def test_it_learns_a_few_clips_by_heart_and_is_evaluated(cli, recordings):
    clips = table_with_descriptions(recordings, lambda clip: "Beeps.", rows=3)
    settings = (
        "optim.steps=300",
        "optim.lr=1e-2",
        "transformer_lm.dropout=0",
        "cache.variants=1",
        "optim.ema.use=false",
    )
    cli(
        *BRIEF,
        "dset=table.csv",
        "run_dir=run",
        "datasource.valid_fraction=0",
        "datasource.trim_silence=false",
        *settings,
    )
    model = audiotrain.load("run")
    for clip in clips:
        truth = model.to_tokens(audiotrain.audio.read(recordings / clip["file_name"], model.sample_rate))
        assert len(truth.unique()) > 4
        assert torch.equal(model.generate_tokens(clip["text"], temperature=0), truth)
    assert "word errors" in cli("evaluate", "run", "--dset", "table.csv", "--asr", "openai/whisper-tiny", "--limit", 1)
