"""Finds where the whole job became slower than its own earlier pace."""
