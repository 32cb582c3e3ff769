"""Training a codec as EnCodec is trained (Défossez et al., 2022), as a plug-in."""
