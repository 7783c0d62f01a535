"""The one sequence of a step, and the state that it updates."""
