"""Finds ranks that are slower than their peers."""
