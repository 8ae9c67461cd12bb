"""Base weights: what each tensor of a checkpoint is, and how an update is added to it."""
