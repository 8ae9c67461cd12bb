"""What all Megatron trainers share: names and layouts, their checkpoints and shards, and running models."""
