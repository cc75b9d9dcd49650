"""From checked mappings to schedulers and optimizers."""
