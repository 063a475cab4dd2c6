"""Finds the ranks that went down together, and the one that failed first."""
