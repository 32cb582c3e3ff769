"""Fast ways to compute the model's parts.

Each is behind one function, which chooses between it and the plain way. Tests hold the two equal.
"""
