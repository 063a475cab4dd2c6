"""Runs inside the training process: takes events off the training thread, and watches it."""
