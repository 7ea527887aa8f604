"""Loading of labels, in all supported formats and directory layouts, into samples."""
