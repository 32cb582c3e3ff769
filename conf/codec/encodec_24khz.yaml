# @package _global_
# EnCodec 24 kHz: codebooks of 1,024 codes, at 75 frames a second.
# It needs the `encodec` extra, which is for non-commercial use only.
compression_model_checkpoint: encodec_24khz  # This name downloads the weights. Or give the path of their .th file.
codec:
  _target_: audiotrain.codec.pretrained.PackagedEncodec.from_pretrained
  checkpoint: ${compression_model_checkpoint}
  bandwidth: 6.0  # kbit/s: 1.5, 3, 6, 12 or 24, for 2 to 32 codebooks.
