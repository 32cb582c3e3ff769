# @package _global_
# Kyutai's Mimi, for speech: codebooks of 2,048 codes, at 12.5 frames a second. Its weights are under CC BY 4.0.
compression_model_checkpoint: kyutai/mimi
codec:
  _target_: audiotrain.codec.pretrained.Mimi.from_pretrained
  checkpoint: ${compression_model_checkpoint}
  codebooks: 8  # Up to 32. Fewer codebooks train and generate faster, and sound worse.
