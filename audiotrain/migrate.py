"""Everything that exists only to read what earlier releases stored. It works on plain dicts and imports no model."""

# Import paths that stored configs hold in `_target_`, and where each class is now.
MOVED_TARGETS = {
    "audiotrain.model.config.TransformerConfig": "audiotrain.nn.config.TransformerConfig",
    "audiotrain.model.transformer.TransformerConfig": "audiotrain.nn.config.TransformerConfig",
    "audiotrain.model.text_encoders.T5Encoder": "audiotrain.nn.conditioners.t5.T5Encoder",
    "audiotrain.model.text_encoders.BuiltinEncoder": "audiotrain.nn.conditioners.trained.BuiltinEncoder",
    "audiotrain.model.text_encoders.TranscriptEncoder": "audiotrain.nn.conditioners.trained.TranscriptEncoder",
    "audiotrain.model.conditioners.t5.T5Encoder": "audiotrain.nn.conditioners.t5.T5Encoder",
    "audiotrain.model.conditioners.trained.BuiltinEncoder": "audiotrain.nn.conditioners.trained.BuiltinEncoder",
    "audiotrain.model.conditioners.trained.TranscriptEncoder": "audiotrain.nn.conditioners.trained.TranscriptEncoder",
    "audiotrain.model.conditioners.phones.PhoneEncoder": "audiotrain.nn.conditioners.phones.PhoneEncoder",
}


def current_target(path: str) -> str:
    """Today's import path of a stored `_target_`, which names a class or one of its class methods."""
    for old, new in MOVED_TARGETS.items():
        if path == old or path.startswith(f"{old}."):
            return new + path.removeprefix(old)
    return path
