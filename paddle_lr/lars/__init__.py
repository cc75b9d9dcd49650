"""Layer-wise adaptive rate scaling. `table` and the kernel modules import without Paddle."""
