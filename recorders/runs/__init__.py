"""Works on a run from outside the job: reads it, forwards it and supervises its command."""
