"""What every other package needs: errors, limits, dtypes and a lazy torch."""
