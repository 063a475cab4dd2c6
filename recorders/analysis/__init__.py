"""Arithmetic on events. Pure: no clock, file or environment."""
