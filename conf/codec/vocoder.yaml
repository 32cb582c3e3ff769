# For speech: pitch, aperiodicity and timbre in codebooks of their own. It is fitted on the training audio.
_target_: audiotrain.codec.vocoder.Vocoder
codebook_size: 256
formant_emphasis: 0.2
