"""What the user has asked for: parameters, options and groups. Nothing here takes a step."""
