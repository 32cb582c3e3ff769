# @package _global_
# Phonemes that are aligned with the audio before training. This is solver=tts/voice's encoder.
conditioners:
  description: {model: phones}
