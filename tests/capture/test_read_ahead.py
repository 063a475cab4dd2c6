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
