# Built in: fitted once on the training audio, with no download. It sounds like an old vocoder.
_target_: audiotrain.codec.spectral.Spectral
sample_rate: 32000
hop: 640
window: 2048
mels: 160
dimensions: 96
codebooks: 4
codebook_size: 512
