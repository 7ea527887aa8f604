"""Result files: their names, locations, records and atomic replacement."""
