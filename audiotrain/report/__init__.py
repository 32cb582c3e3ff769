"""Showing a run to people: pictures, and one HTML page."""
