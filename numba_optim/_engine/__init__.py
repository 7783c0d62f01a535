"""What an optimizer holds between steps, and the sequence of one step."""
