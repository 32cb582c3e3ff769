"""Captions, and turning them into ids."""
