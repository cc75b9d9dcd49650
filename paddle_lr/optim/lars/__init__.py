"""Layer-wise adaptive rate scaling."""
