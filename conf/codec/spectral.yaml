# Quantised mel spectrograms. It is fitted on the training audio, downloads nothing, and sounds like an old vocoder.
_target_: audiotrain.codec.spectral.Spectral
sample_rate: 32000
hop: 640  # Samples in a frame.
window: ${if_speech:1024,2048}  # Samples in the STFT's window. Speech changes faster than music.
mels: ${if_speech:96,160}
dimensions: ${if_speech:64,96}  # The size of the vectors that are quantised.
codebooks: 4
codebook_size: 512
