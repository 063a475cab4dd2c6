import pytest


def pytest_itemcollected(item):
    """Marks tests from here, because the files that pin a release are never edited."""
    if "framework" in item.name:
        item.add_marker(pytest.mark.slow)
