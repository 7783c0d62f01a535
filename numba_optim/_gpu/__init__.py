"""The GPU target, for AMD and NVIDIA."""
