"""Slurm: its variables, its commands and their output."""
