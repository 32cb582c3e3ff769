"""python in_parler.py MODEL: what Parler-TTS computes from a model and request.pt, into answer.pt."""

import sys

import torch
from parler_tts import ParlerTTSForConditionalGeneration
from transformers import AutoTokenizer

torch.set_grad_enabled(False)
request = torch.load("request.pt")
model, report = ParlerTTSForConditionalGeneration.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(report.values()), report
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
inputs = {
    "input_ids": tokenizer(request["description"], return_tensors="pt").input_ids,
    "prompt_input_ids": tokenizer(request["text"], return_tensors="pt").input_ids,
}
tokens = request["tokens"][0]
logits = model(**inputs, decoder_input_ids=tokens).logits[:, -tokens.shape[1] :]
heard, decode = [], model.audio_encoder.decode
model.audio_encoder.decode = lambda audio_codes, **options: (
    heard.append(audio_codes) or decode(audio_codes=audio_codes, **options)
)
sound = model.generate(**inputs, do_sample=False, max_new_tokens=request["steps"])
torch.save({"logits": logits, "greedy": heard[0].reshape(len(tokens), -1), "sound": sound[0]}, "answer.pt")
