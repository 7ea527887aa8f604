"""The HTML and CSV reports on a results directory."""
