"""PEFT's adapter folders, and the other writers that borrow its keys."""
