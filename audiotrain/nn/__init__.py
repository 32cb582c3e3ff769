"""The language model. Shapes: B batch, K codebooks, T frames, S condition length, D width."""
