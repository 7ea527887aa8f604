"""The studio: a web application for labelling, training, inference and review."""
