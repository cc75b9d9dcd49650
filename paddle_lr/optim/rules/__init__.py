"""Our optimizers: a file for each, with its formula and its arguments."""
