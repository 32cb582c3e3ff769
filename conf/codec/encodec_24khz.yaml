# @package _global_
# EnCodec 24 kHz from the `encodec` package, which is an extra: codebooks of 1,024 at 75 Hz. Non-commercial.
compression_model_checkpoint: encodec_24khz  # The package's download, or the path of its .th file.
codec:
  _target_: audiotrain.codec.encodec_package.PackagedEncodec.from_pretrained
  checkpoint: ${compression_model_checkpoint}
  bandwidth: 6.0  # kbit/s: 1.5, 3, 6, 12 or 24, for 2 to 32 codebooks.
