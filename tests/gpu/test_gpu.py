"""`make test-gpu`: the CUDA paths against the CPU's. Nothing is downloaded."""

import pytest
import torch
from helpers import finish, launch, metrics, tiny_codec_command, train_command

import audiotrain
from audiotrain.codec.pretrained import Encodec
from audiotrain.nn.conditioners import Prompt
from audiotrain.nn.decoding import Stepper
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.transformer import TransformerConfig

pytestmark = pytest.mark.gpu
PLAIN = ("optim.optimizer=adamw", "optim.lr=1e-3", "optim.steps=6")
GPU = ("trainer.accelerator=cuda", "trainer.devices=1", "generate.every_steps=3")


def assert_near(run, other, tolerance):
    assert dict(metrics(run, "train/ce")) == pytest.approx(dict(metrics(other, "train/ce")), abs=tolerance)


@pytest.mark.parametrize(
    "setting",
    ["autocast=false", "autocast_dtype=bfloat16", "autocast_dtype=float16", "compile=true", "optim.ema.device=cpu"],
)
def test_training_follows_the_cpu_and_resumes(train, setting):
    train(*PLAIN, run="cpu")
    printed = train(*PLAIN, *GPU, setting, "trainer.max_steps=3") + train(*PLAIN, *GPU, setting)
    assert "training goes on" not in printed
    assert_near("run", "cpu", 0.05)


@pytest.mark.parametrize("setting", ["speech.ctc_weight=1", "cache.use=false"])
def test_speech_trains_with_muon_and_samples(train_voice, setting):
    train_voice(setting, run="cpu")
    assert "training goes on" not in train_voice(setting, *GPU, "cache.path=own", "logging.log_tensorboard=true")
    assert_near("run", "cpu", 0.1)


@pytest.mark.parametrize("kind", ["encodec", "mini"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_codec_trains_as_on_the_cpu_and_resumes(cli, songs, kind, dtype):
    cli(*tiny_codec_command(kind, songs, "cpu"))
    command = tiny_codec_command(kind, songs, "run", *GPU, "autocast=true", f"autocast_dtype={dtype}")
    assert "training goes on" not in cli(*command, "trainer.max_steps=2") + cli(*command)
    assert metrics("run", "train/loss")[0] == pytest.approx(metrics("cpu", "train/loss")[0], rel=0.05)


@pytest.mark.parametrize("fsdp", ["false", "true"])
def test_two_gpus_equal_one(train, songs, fsdp):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    train(*PLAIN, *GPU, "autocast=false", run="one")
    finish(
        launch(*train_command(songs, "two", *PLAIN, *GPU, "autocast=false", "trainer.devices=2", f"fsdp.use={fsdp}"))
    )
    assert_near("two", "one", 1e-3)


@pytest.mark.parametrize(("run", "text"), [("trained", "a flute tune"), ("voice_run", "abcab")])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@torch.no_grad()
def test_a_cuda_graph_gives_the_logits_of_plain_decoding(request, capfd, run, text, precision):
    model = audiotrain.load(request.getfixturevalue(run), device="cuda", precision=precision)
    tokens = model.generate_tokens([text], seed=0)[0][None]
    context = model.context([Prompt(text, frames=25)])

    def stepwise_logits(fast):
        model.lm.fast = fast
        stepper = Stepper(model.lm, context, tokens.shape[2])
        return torch.cat([stepper.guided_logits(step, 1) for step in tokens.split(1, 2)])

    graphed = stepwise_logits(fast=True)
    plain = stepwise_logits(fast=False)
    assert "CUDA graph" not in capfd.readouterr().err
    assert (graphed - plain).norm() < (2e-3 if precision == "float32" else 3e-2) * plain.norm()  # TF32 rounds too.
    assert abs(model.generate(text)).max() > 0


def test_self_attention_runs_as_flash_attention():
    lm = LanguageModel(TransformerConfig(128, 1, 2), 4, 24, False).cuda()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION), torch.autocast("cuda"):
        lm.loss(torch.randint(24, (2, 4, 50), device="cuda"), None).backward()
    assert lm.heads.weight.grad.isfinite().all()


def test_encodec_gives_nearly_the_cpus_tokens(encodec_folder):
    codec = Encodec.from_pretrained(str(encodec_folder))
    audio = 0.1 * torch.randn(2, 32000)
    expected = codec.encode(audio)[:, 0]
    assert (codec.cuda().encode(audio.cuda())[:, 0].cpu() == expected).float().mean() > 0.9  # TF32 rounds.


@pytest.mark.parametrize("setting", ["autocast_dtype=bfloat16", "autocast_dtype=float16", "compile=true"])
def test_the_doctor_passes(songs, setting):
    diagnosis = audiotrain.doctor(overrides=train_command(songs, "run", *GPU, "dataset.micro_batch_size=auto", setting))
    assert diagnosis.ok, str(diagnosis)
    assert "CUDA graph" not in str(diagnosis)


@pytest.mark.parametrize(("first", "then"), [("float16", "bfloat16"), ("float16", "float32"), ("bfloat16", "float16")])
def test_a_run_resumes_in_another_precision(train, first, then):
    train(*PLAIN, run="cpu")
    train(*PLAIN, *GPU, f"autocast_dtype={first}", "trainer.max_steps=3")
    train(*PLAIN, *GPU, f"autocast_dtype={then}")
    assert_near("run", "cpu", 0.05)
