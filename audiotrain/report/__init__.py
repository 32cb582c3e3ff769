"""Showing runs to people: pictures, one run's HTML page, and a table of several."""
