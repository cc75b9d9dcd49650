"""The parts of a training script."""
