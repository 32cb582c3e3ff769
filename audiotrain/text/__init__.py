"""Text processing without torch: captions, normalisation, lexicons, phonemes and tokenizers."""
