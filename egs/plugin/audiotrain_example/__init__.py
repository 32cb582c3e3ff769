"""One of each kind of plug-in. Each has a module of its own, so that `check` can read a layout without torch."""
