# @package _global_
# The Descript Audio Codec: 9 codebooks of 1,024 codes, at 86 frames a second. Its weights are under the MIT licence.
compression_model_checkpoint: descript/dac_44khz
codec:
  _target_: audiotrain.codec.pretrained.Dac.from_pretrained
  checkpoint: ${compression_model_checkpoint}
  codebooks: 9  # Fewer codebooks train and generate faster, and sound worse.
