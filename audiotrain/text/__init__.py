"""Captions and transcripts, and turning them into ids."""
