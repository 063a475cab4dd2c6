"""The small training job that `recorders demo` runs."""
