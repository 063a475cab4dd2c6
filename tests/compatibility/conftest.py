import pytest


def pytest_itemcollected(item):
    """Marks tests from here, because the files that pin a release are never edited."""
    if "framework" in item.name:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def _own_cache(tmp_path_factory):
    """The commands here run without our variables, so they would find the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
