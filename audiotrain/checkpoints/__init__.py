"""A run's folder, and saving, loading, importing and exporting models.

`folder`, `history` and `reading` import torch only to read a checkpoint, so that inspecting runs is quick.
"""
