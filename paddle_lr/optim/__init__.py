"""What each parameter gets, and the optimizers that apply it."""
