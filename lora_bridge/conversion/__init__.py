"""What all readers and writers share. It reads and writes no format itself."""
