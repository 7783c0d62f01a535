"""The arithmetic of a step, written once. Nothing here knows which target compiles it."""
