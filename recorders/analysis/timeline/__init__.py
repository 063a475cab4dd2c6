"""One process: turns its records into running totals, and stores those as rollups."""
