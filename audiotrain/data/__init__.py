"""From clips to batches: reviewing a corpus, augmentation, the caches of tokens and features, and the sampler."""
