"""IIIF sources: the documents that list images, and the image services."""
