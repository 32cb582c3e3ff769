"""The command line. Each command parses its arguments, calls one job and prints the result."""
