"""From a language model to tokens, and from tokens to sound as they come."""
