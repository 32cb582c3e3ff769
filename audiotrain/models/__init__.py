"""Whole models: a class for each family, over a codec, a conditioner and a language model."""
