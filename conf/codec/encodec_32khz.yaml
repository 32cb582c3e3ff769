# MusicGen's codec: 4 codebooks of 2,048 at 50 Hz. Meta's weights are for non-commercial use.
_target_: audiotrain.codec.encodec.Encodec.from_pretrained
checkpoint: ${compression_model_checkpoint}
