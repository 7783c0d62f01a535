"""What the user passes: arrays, trees, options and groups. Nothing here takes a step."""
