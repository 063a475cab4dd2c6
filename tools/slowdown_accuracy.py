"""Measures how well slowdowns are found: `python -m tools.slowdown_accuracy FIRST_SEED JOBS`."""

import statistics
import sys

from tests.support.paced_jobs import SHAPES, paced_job
from tests.support.timelines import summarize


def main(first_seed: int, jobs: int) -> None:
    """Print the results for that many healthy jobs, and as many that become 10% slower."""
    alarms = 0
    for seed in range(first_seed, first_seed + jobs):
        job = paced_job(seed)
        if findings := summarize(job.process).findings:
            alarms += 1
            print(f"seed {seed}, healthy: {findings[0].message} {job.habits}")
    errors = []
    for seed in range(first_seed + jobs, first_seed + 2 * jobs):
        shape = SHAPES[seed % len(SHAPES)]
        job = paced_job(seed, shape)
        summary = summarize(job.process)
        error = summary.slow_step_seconds / job.lost_seconds - 1
        if [finding.kind for finding in summary.findings] == ["slowdown"]:
            errors.append(abs(error))
        if abs(error) > 0.2:
            print(f"seed {seed}, {shape}: the cost is off by {error:.0%}. {job.habits}")
    print(f"Healthy jobs with a finding: {alarms} of {jobs}")
    print(f"Slowdowns found: {len(errors)} of {jobs}")
    print(f"Costs within a fifth: {sum(error <= 0.2 for error in errors)} of {len(errors)}")
    print(f"Median error of the cost: {statistics.median(errors):.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
