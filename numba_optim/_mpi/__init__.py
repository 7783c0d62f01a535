"""The parts of `Sharded`."""
