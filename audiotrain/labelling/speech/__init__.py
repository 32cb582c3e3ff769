"""From raw speech to clips with their words: detect, cut, transcribe, and match to a script."""
