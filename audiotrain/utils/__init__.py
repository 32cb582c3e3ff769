"""Plumbing that every other package uses: errors, the console, files, caches, the hub, the registry and devices."""
