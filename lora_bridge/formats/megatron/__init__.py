"""What Megatron trainers save: a file for each rank, as ART has them, and the checkpoints of Megatron-Bridge."""
