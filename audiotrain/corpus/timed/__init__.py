"""Timed text beside a long recording: subtitles, Audacity's labels and Praat's TextGrids."""
