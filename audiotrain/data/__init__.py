"""From clips to batches of tokens: augmentation, the token cache and the sampler."""
