"""The neutral form that every format is read into and written from. It holds shapes, and loads values on demand."""
