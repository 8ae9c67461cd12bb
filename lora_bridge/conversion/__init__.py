"""What all readers and writers share. Knows no format."""
