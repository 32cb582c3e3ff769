# Built in: fitted once on the training audio, with no download. It sounds like an old vocoder.
_target_: audiotrain.codec.spectral.Spectral
sample_rate: 32000
hop: 640
window: ${if_speech:1024,2048}  # Speech changes faster than music.
mels: ${if_speech:96,160}
dimensions: ${if_speech:64,96}
codebooks: 4
codebook_size: 512
