"""Sources at an address, which are copied into the cache once and then read like any other."""
