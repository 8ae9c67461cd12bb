"""A running Megatron model. Modules are recognised by their attributes, so that no one release is needed."""
