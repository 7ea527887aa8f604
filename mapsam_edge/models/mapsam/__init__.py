"""The MapSAM network."""
