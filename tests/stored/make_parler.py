"""Write tests/stored/parler with Parler-TTS's own classes, and what they compute from it.

bash benchmarks/peers/install_parler.sh .venv-parler
.venv-parler/bin/python tests/stored/make_parler.py
"""

import functools
import json
import string
from pathlib import Path

import parler_tts
import tokenizers
import torch
import transformers
from parler_tts.dac_wrapper import modeling_dac

OUT = Path(__file__).parent / "parler"
WORDS, DESCRIPTION = "Good morning to you.", "A calm voice."
CODES, END, START, VOCABULARY = 32, 32, 33, 40

pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *".,'?!", "▁the", "ing", "▁voice"]
unigram = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
unigram.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
unigram.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
tokenizer = transformers.T5TokenizerFast(tokenizer_object=unigram, extra_ids=0)

torch.manual_seed(0)
torch.set_grad_enabled(False)
modeling_dac.DAC = functools.partial(modeling_dac.DAC, encoder_dim=1, decoder_dim=16)
special = {"pad_token_id": END, "eos_token_id": END, "bos_token_id": START}
size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "ffn_dim": 64}
t5 = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "feed_forward_proj": "gated-gelu"}
config = parler_tts.ParlerTTSConfig.from_sub_models_config(
    transformers.T5Config(vocab_size=len(pieces), **t5),
    parler_tts.DACConfig(num_codebooks=4, codebook_size=CODES, latent_dim=16),
    parler_tts.ParlerTTSDecoderConfig(VOCABULARY, max_position_embeddings=256, num_codebooks=4, **size, **special),
    vocab_size=len(pieces),
)
model = parler_tts.ParlerTTSForConditionalGeneration(config).eval()
model.generation_config = transformers.GenerationConfig(decoder_start_token_id=START, **special)
for name, weight in model.named_parameters():  # Its own start has equal norms, which would hide a mix-up of names.
    if name.startswith("audio_encoder") and name.endswith("original0"):
        weight.uniform_(0.6, 1.2)
    elif name.endswith("alpha") or not (name.startswith("audio_encoder") or "embed_positions" in name):
        weight.add_(0.2 * torch.randn_like(weight))
for head in model.decoder.lm_heads:  # A trained model never picks the tokens that stand for no sound.
    head.weight[CODES:] = 0
model.save_pretrained(OUT)
tokenizer.save_pretrained(OUT)
# The published models were saved when DAC's type and weight norm had other names.
stored = json.loads((OUT / "config.json").read_text())
stored["audio_encoder"]["model_type"] = "dac"
(OUT / "config.json").write_text(json.dumps(stored | {"transformers_version": "4.40.2"}, indent=1))

inputs = {
    "input_ids": tokenizer(DESCRIPTION, return_tensors="pt").input_ids,
    "prompt_input_ids": tokenizer(WORDS, return_tensors="pt").input_ids,
}
tokens = torch.randint(START + 1, (1, 4, 12))
logits = model(**inputs, decoder_input_ids=tokens[0]).logits[:, -12:]
sound = torch.sin(torch.arange(10240) ** 1.4 / 300)[None, None]
codes = model.audio_encoder.encode(sound).audio_codes
decode = model.audio_encoder.decode
expected = {"tokens": tokens, "logits": logits, "sound": sound, "codes": codes[0], "decoded": decode(codes, [None])[0]}
heard = []
model.audio_encoder.decode = lambda audio_codes, **options: heard.append(audio_codes) or decode(audio_codes, **options)
model.generate(**inputs, do_sample=False, max_new_tokens=24)
torch.save(expected | {"greedy": heard[0][0]}, OUT / "expected.pt")
