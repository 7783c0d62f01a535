"""The table of a step: laying it out once, and binding each step's arrays to it."""
