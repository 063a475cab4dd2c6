"""Following every run under a directory in one process, for `recorders watch DIR`."""
