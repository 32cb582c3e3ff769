"""Frozen codecs, which turn audio into tokens and back."""
