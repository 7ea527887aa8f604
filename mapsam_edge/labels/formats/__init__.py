"""Label formats. To add one, subclass `base.Label` and register it in `pairing`."""
