"""`Run`, and the first lines of a training script."""
