"""The self-test of `paddle-lr doctor`."""
