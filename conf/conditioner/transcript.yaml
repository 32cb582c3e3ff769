# @package _global_
# Transcripts, which the model learns to align with the audio. This is solver=tts's encoder.
conditioners:
  description: {model: transcript}
