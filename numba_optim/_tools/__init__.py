"""What is built on the optimizers: the parts of `minimize`, and the command line."""
