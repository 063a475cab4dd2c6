"""Imports and exports events in other tools' formats."""
