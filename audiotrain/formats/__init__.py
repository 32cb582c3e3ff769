"""Models as folders on disk: our own export, transformers' and AudioCraft's."""
