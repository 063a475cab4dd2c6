"""Reads and checks configuration: keys, files, the environment, flags and overlays."""
