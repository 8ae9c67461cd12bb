"""Low-rank updates and their row orders. Knows no names and no files."""
