"""Scoring of a model against labels, with no optional dependency."""
