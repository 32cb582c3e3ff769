"""Write tests/stored/audiocraft with AudioCraft's own classes and export, and what they compute from it.

.venv-peers/bin/python tests/stored/make_audiocraft.py
"""

import os
import tempfile
from pathlib import Path

import audiocraft
import torch
from audiocraft.models import builders
from audiocraft.modules.conditioners import ConditioningAttributes
from audiocraft.utils import export
from hydra import compose, initialize_config_dir

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
OUT = Path(__file__).parent / "audiocraft"
CPU = ["device=cpu", "dtype=float32"]
with initialize_config_dir(str(Path(audiocraft.__file__).parent.parent / "config"), version_base="1.1"):
    size = [
        "transformer_lm.dim=16",
        "transformer_lm.num_heads=2",
        "transformer_lm.num_layers=2",
        "transformer_lm.card=32",
    ]
    t5 = "conditioners.description.t5.name=t5-small"
    lm_config = compose("config", ["solver=musicgen/musicgen_base_32khz", t5, *size, *CPU])
    size = ["seanet.n_filters=2", "seanet.dimension=8", "rvq.bins=32", "rvq.kmeans_init=false"]
    codec_config = compose("config", ["solver=compression/encodec_musicgen_32khz", *size, *CPU])

torch.manual_seed(0)
torch.set_grad_enabled(False)
lm, codec = builders.get_lm_model(lm_config).eval(), builders.get_compression_model(codec_config).eval()
for weight in lm.parameters():  # Its own start has equal norms, which would hide a mix-up of names.
    weight.add_(0.3 * torch.randn_like(weight))
sound = torch.sin(torch.arange(6400) ** 1.4 / 300)[None, None]
residual = codec.encoder(sound)[0].T
for layer in codec.quantizer.vq.layers:
    layer.codebook.copy_(residual[torch.randint(10, (32,))] + 0.3 * residual.std(0) * torch.randn(32, 8))
    residual = residual - layer._codebook.decode(layer._codebook.encode(residual))

with tempfile.TemporaryDirectory() as folder:
    for model, config, write, name in (
        (lm, lm_config, export.export_lm, "state_dict.bin"),
        (codec, codec_config, export.export_encodec, "compression_state_dict.bin"),
    ):
        torch.save(
            {"best_state": {"model": model.state_dict()}, "fsdp_best_state": {}, "xp.cfg": config}, f"{folder}/x"
        )
        write(f"{folder}/x", OUT / name)
export.export_pretrained_compression_model("facebook/encodec_32khz", OUT / "named_codec.bin")

prompt, tokens = [ConditioningAttributes(text={"description": "calm piano"})], torch.randint(33, (1, 4, 12))
codes = codec.encode(sound)[0]
greedy = lm.generate(None, prompt, max_gen_len=15, use_sampling=False, cfg_coef=3.0)
expected = {"tokens": tokens, "logits": lm(tokens, prompt), "greedy": greedy, "codes": codes}
torch.save(expected | {"sound": sound, "decoded": codec.decode(codes)}, OUT / "expected.pt")
