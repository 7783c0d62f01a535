"""Binding: checking a step's arrays, and writing their addresses into the kernels' table."""
