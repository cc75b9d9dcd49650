"""What our optimizers share: state, master weights, groups, clipping, and the two ways to run a formula."""
