# MusicGen's codec: 4 codebooks of 2,048 codes, at 50 frames a second. The weights are for non-commercial use only.
_target_: audiotrain.codec.pretrained.Encodec.from_pretrained
checkpoint: ${compression_model_checkpoint}
