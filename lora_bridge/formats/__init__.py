"""The formats that we read and write. `table.py` lists them."""
