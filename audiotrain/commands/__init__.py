"""The Python API: all that a command does, apart from parsing and printing."""
