"""MAGNeT (Ziv et al., 2024), as a plug-in. A copy of this folder under any name works the same.

The solver has a module of its own, so that generating does not import Lightning.
"""
