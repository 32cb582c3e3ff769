"""python in_audiocraft.py EXPORT: what AudioCraft computes from an export and request.pt, into answer.pt."""

import sys

import torch
from audiocraft.models import MusicGen

torch.set_grad_enabled(False)
request = torch.load("request.pt")
model = MusicGen.get_pretrained(sys.argv[1], device="cpu")
model.set_generation_params(use_sampling=False, duration=request["seconds"], cfg_coef=3.0)
melody = request["melody"]
prompts, _ = model._prepare_tokens_and_attributes([request["text"]], None, None if melody is None else [melody])
if melody is None:
    sound, greedy = model.generate([request["text"]], return_tokens=True)
else:
    sound, greedy = model.generate_with_chroma([request["text"]], melody[None], 32000, return_tokens=True)
torch.save({"logits": model.lm(request["tokens"], prompts), "greedy": greedy, "sound": sound}, "answer.pt")
