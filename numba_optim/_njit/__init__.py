"""Steps that the user's own `@njit` functions take."""
