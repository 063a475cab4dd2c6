"""An SDK draws from a private generator on our threads, and from the global one elsewhere."""

import importlib
import random
import sys
import threading
import uuid
from importlib.machinery import SourceFileLoader

import pytest

from recorders._threads import BackgroundThread
from recorders._threads.private_random import isolate_sdk_random

SOURCES = {
    "module": "import random\ndef draw(): return random.uniform(0, 1)",
    "alias": "import random as chance\ndef draw(): return chance.random()",
    "function": "from random import getrandbits\ndef draw(): return getrandbits(60)",
    "default": "import random\ndef draw(source=random.random): return source()",
    "keyword": "import random\ndef draw(*, source=random.random): return source()",
    "method": (
        "import random\nclass Backoff:\n"
        "    def __init__(self, random=random.random): self.random = random\n"
        "def draw(): return Backoff().random()"
    ),
    "attribute": (
        "import random\nclass Backoff: jitter = random.random\n"
        "def draw(): return Backoff().jitter()"
    ),
}


@pytest.fixture
def make_sdk(tmp_path, monkeypatch):
    """Writes a package with the module `retry`, and returns that module's name."""
    package = tmp_path / f"sdk_{uuid.uuid4().hex}"
    package.mkdir()
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def make(source):
        (package / "retry.py").write_text(source)
        return package.name, f"{package.name}.retry"

    return make


def run_on(thread_class, *args, work):
    results = []
    thread = thread_class(*args, target=lambda: results.append(work()))
    thread.start()
    thread.join()
    (result,) = results
    return result


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize("form", SOURCES)
def test_only_the_users_threads_move_the_global_generator(make_sdk, form, imported_first):
    package, name = make_sdk(SOURCES[form])
    random.seed(0)
    reference = {}
    exec(SOURCES[form], reference)
    expected = [reference["draw"](), reference["draw"]()]
    if imported_first:
        importlib.import_module(name)
    isolate_sdk_random(package)

    def draw():
        return importlib.import_module(name).draw()

    random.seed(0)
    assert run_on(BackgroundThread, "test", work=draw) not in expected
    assert [draw(), run_on(threading.Thread, work=draw)] == expected


def test_a_thread_that_the_sdk_starts_from_ours_is_private_too(make_sdk):
    package, name = make_sdk(SOURCES["module"])
    isolate_sdk_random(package)
    draw = importlib.import_module(name).draw
    before = random.getstate()
    run_on(BackgroundThread, "test", work=lambda: run_on(threading.Thread, work=draw))
    assert random.getstate() == before


def test_an_sdk_that_seeds_on_our_thread_leaves_the_trainers_seed(make_sdk):
    package, name = make_sdk("import random\ndef reseed(): random.seed(1)")
    isolate_sdk_random(package)
    before = random.getstate()
    run_on(BackgroundThread, "test", work=importlib.import_module(name).reseed)
    assert random.getstate() == before


def test_other_modules_and_the_sdks_loader_are_left_as_they_are(make_sdk):
    package, name = make_sdk(SOURCES["module"])
    isolate_sdk_random(package)
    module = importlib.import_module(name)
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader
    assert module.random.Random is random.Random
    assert sys.modules["random"] is random and type(random.random) is type(len)
