"""`python -m lora_bridge`."""

from .cli import main

main()
