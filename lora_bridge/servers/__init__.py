"""What the clients of all servers share, and the folder through which adapters reach them."""
