"""Megatron's per-expert form: a safetensors file and a manifest for each rank, as OpenPipe ART has them."""
