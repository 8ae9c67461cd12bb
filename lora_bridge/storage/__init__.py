"""Files: safetensors, torch_dist, configs and atomic output. Knows no LoRA."""
