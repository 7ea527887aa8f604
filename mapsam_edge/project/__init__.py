"""Studio projects: a directory with the settings, labels, model and results."""
