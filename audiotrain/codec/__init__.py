"""Frozen codecs: audio to tokens and back."""
