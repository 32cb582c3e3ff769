"""From prompts to what the language model reads: text encoders, label tables, and the fuser that places them."""
