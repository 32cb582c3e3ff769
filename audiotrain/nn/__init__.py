"""The neural network, and the classes to subclass in order to change it.

Shapes are written with these letters: B rows of a batch, K token streams, T frames or steps, S positions of a
condition, D the model's width, and V the tokens that a stream can predict.
"""

from audiotrain.nn.attention import Attention, LayerCache
from audiotrain.nn.context import Context
from audiotrain.nn.decoding import Generators, Sampling, sample, uniform
from audiotrain.nn.lm import CodeLanguageModel, LanguageModel, LMOutput, ParlerLanguageModel
from audiotrain.nn.transformer import Block, TransformerConfig

__all__ = [
    "Attention",
    "Block",
    "CodeLanguageModel",
    "Context",
    "Generators",
    "LMOutput",
    "LanguageModel",
    "LayerCache",
    "ParlerLanguageModel",
    "Sampling",
    "TransformerConfig",
    "sample",
    "uniform",
]
