"""The `paddle-lr` command."""
