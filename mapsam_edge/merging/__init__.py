"""Merge the results of a collection of sheets into one layer per feature."""
