"""What is imported late must still load when it is needed."""

import pytest

from tests.support import python


@pytest.mark.slow
def test_a_job_at_its_limit_of_open_files_still_gets_a_summary():
    result = python("""
        import resource
        from recorders import measurement
        running = measurement.initialize(run="job")
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        summary = running.summary()
        from recorders import Summary
        print(type(summary) is Summary, summary.run, summary.whole_run)
    """)
    assert (result.returncode, result.stdout) == (0, "True job False\n")


@pytest.mark.slow
def test_a_job_is_measured_under_an_import_hook_whose_loader_gives_no_code():
    result = python("""
        import importlib.abc, importlib.machinery, sys

        class Loader(importlib.abc.Loader):
            def __init__(self, loader):
                self.exec_module = loader.exec_module

        class Finder:
            def find_spec(name, path, target=None):
                if name.startswith("recorders.summary."):
                    spec = importlib.machinery.PathFinder.find_spec(name, path)
                    spec.loader = Loader(spec.loader)
                    return spec

        sys.meta_path.insert(0, Finder)
        from recorders import measurement
        print(measurement.initialize(run="job").summary().run)
    """)
    assert (result.returncode, result.stdout) == (0, "job\n"), result.stderr
