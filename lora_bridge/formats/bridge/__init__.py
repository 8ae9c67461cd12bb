"""Megatron-Bridge's adapter-only `torch_dist` checkpoints, which verl and NeMo-RL save too."""
