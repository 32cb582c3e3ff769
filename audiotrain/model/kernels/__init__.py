"""Fast ways to compute the model's parts. Each is one function, which a test holds equal to the plain way."""
