"""How a base holds a matrix: as plain floats, in FP8, or packed. Each has a codec."""
