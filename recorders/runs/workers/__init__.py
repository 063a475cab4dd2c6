"""The processes that share long readings: local ones, or those of a Ray cluster."""
