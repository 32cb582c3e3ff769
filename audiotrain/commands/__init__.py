"""The command line, in `main` and `arguments`, and the commands that no other package is the home of."""
