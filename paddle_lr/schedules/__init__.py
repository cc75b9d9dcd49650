"""Curves and their analysis, which need no Paddle, and the `Scheduler` that reads them."""
