"""The HTTP prediction API, for capture software in any language."""
