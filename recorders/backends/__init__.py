"""The built-in recorders. Each imports its vendor's SDK on its own thread."""
