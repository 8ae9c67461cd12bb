"""Starting Megatron-Bridge, or a trainer that is built on it, from an adapter."""
