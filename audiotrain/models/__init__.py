"""A whole model: the language model with its codec and its text side."""
