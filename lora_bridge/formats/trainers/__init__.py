"""Training runs as each trainer leaves them: which step to take, where its adapter is, and what its settings were."""
