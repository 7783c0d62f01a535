"""What `numba_optim.torch` needs to run the engine on tensors that torch owns and may replace."""
