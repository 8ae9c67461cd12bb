"""PEFT's keys and settings, which most tools borrow: reading such tensors, and naming those to write."""
