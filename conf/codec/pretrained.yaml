# The codec that compression_model_checkpoint names: a run of solver=compression, an export, or an EnCodec, DAC or Mimi.
# Setting that key chooses this option.
_target_: audiotrain.checkpoints.loading.load_codec
checkpoint: ${compression_model_checkpoint}
