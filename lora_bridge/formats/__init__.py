"""Each format is read into, and written from, the neutral form."""
