"""Trained models: storing, loading and generating. Nothing here needs Lightning."""
