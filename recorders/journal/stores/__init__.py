"""Where a run's files are kept: a directory or a bucket."""
