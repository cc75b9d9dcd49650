"""The training scripts of Paddle's vision suites: a short adapter for each, on shared parts."""
