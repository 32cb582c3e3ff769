"""Write tests/stored/audiocraft_magnet with AudioCraft's own MAGNeT and export, and what it computes.

.venv-peers/bin/python tests/stored/make_magnet.py [OUT]
"""

import os
import sys
import tempfile
from pathlib import Path

import audiocraft
import torch
from audiocraft.models import loaders
from audiocraft.models.builders import get_lm_model
from audiocraft.modules.conditioners import ConditioningAttributes
from audiocraft.utils import export
from hydra import compose, initialize_config_dir

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
OUT = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "audiocraft_magnet")
FRAMES = 24
size = {"dim": 16, "num_heads": 2, "num_layers": 2, "card": 32, "subcodes_context": 3}
# AudioCraft's fused attention takes a mask only through xformers, so this uses its own plain attention.
attention = {"memory_efficient": "false", "custom": "true"}
settings = [f"transformer_lm.{name}={value}" for name, value in (size | attention).items()]
settings += ["conditioners.description.t5.name=t5-small", "dataset.segment_duration=1", "masking.span_len=2"]
with initialize_config_dir(str(Path(audiocraft.__file__).parent.parent / "config"), version_base="1.1"):
    config = compose("config", ["solver=magnet/magnet_32khz", *settings, "device=cpu", "dtype=float32"])

torch.manual_seed(0)
torch.set_grad_enabled(False)
lm = get_lm_model(config)
for weight in lm.parameters():  # Its own start has equal norms, which would hide a mix-up of names.
    weight.add_(0.3 * torch.randn_like(weight))
with tempfile.TemporaryDirectory() as folder:
    torch.save({"best_state": {"model": lm.state_dict()}, "fsdp_best_state": {}, "xp.cfg": config}, f"{folder}/x")
    export.export_lm(f"{folder}/x", OUT / "state_dict.bin")

lm = loaders.load_lm_model_magnet(OUT, compression_model_frame_rate=FRAMES)  # Its masks then fit these frames.
prompt = [ConditioningAttributes(text={"description": "calm piano"})]
tokens = torch.randint(33, (1, 4, FRAMES))
logits = []
for stage in range(4):
    known = tokens.clone()
    known[:, stage + 1 :] = lm.special_token_id
    logits.append(lm(known, prompt, stage=stage)[:, stage])
greedy = lm.generate(None, prompt, max_gen_len=FRAMES, use_sampling=False, decoding_steps=[1, 1, 1, 1])
torch.save({"tokens": tokens, "logits": torch.stack(logits, 1), "greedy": greedy}, OUT / "expected.pt")
