"""Showing results to people: one run's HTML report, a table that compares runs, and spectrogram images."""
