"""What matrices a model has, and what transformers calls them. Knows no trainer and no server."""
