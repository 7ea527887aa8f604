"""Sheet readers. To add one, subclass `Source` and `Sheet`, and register it in `factory`."""
