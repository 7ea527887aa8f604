"""Discovery of input sheets, and sampling of patches from them."""
