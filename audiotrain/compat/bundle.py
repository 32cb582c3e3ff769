"""The release's tables of codecs and text encoders, which hold only the built-in kinds. Use the registry."""

from audiotrain import registry

CODECS = {kind: registry.lookup("codec", kind) for kind in registry.BUILT_IN["codec"]}
TEXT_ENCODERS = {kind: registry.lookup("text_encoder", kind) for kind in registry.BUILT_IN["text_encoder"]}
