"""Describing music by what can be measured in it."""
