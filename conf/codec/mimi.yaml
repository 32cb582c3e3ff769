# @package _global_
# Kyutai's Mimi, for speech: codebooks of 2,048 at 12.5 Hz. Its weights are under CC BY 4.0.
compression_model_checkpoint: kyutai/mimi
codec:
  _target_: audiotrain.codec.mimi.Mimi.from_pretrained
  checkpoint: ${compression_model_checkpoint}
  codebooks: 8  # Up to 32. Fewer are quicker to model, and sound rougher.
