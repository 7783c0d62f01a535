"""Machine code for the host: compiling it, caching it, and letting it read Python's objects."""
