"""Evaluating a trained model. Every metric is reported for real audio, for its codec round trip, and for the model."""
