"""Finds stalls, and the ranks that the others waited for."""
