"""Says why something went wrong, and what to do about it."""
