# For speech: pitch, aperiodicity and timbre, each in separate codebooks. It is fitted on the training audio.
_target_: audiotrain.codec.vocoder.Vocoder
codebook_size: 256
formant_emphasis: 0.2  # How much decoding sharpens the peaks of the spectrum.
