"""Plug-ins that ship with audiotrain. They import only its public names, and it treats their classes as a user's."""
