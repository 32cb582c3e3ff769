"""Finding out from the audio what its files do not say: when each phone is spoken. It needs no torch and no model."""
