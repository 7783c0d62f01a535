"""All that leans on the insides of Numba, llvmlite and CPython. It knows nothing of optimizers."""
