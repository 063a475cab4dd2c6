"""Who this process is: its place in the job, as launchers and schedulers tell it."""
