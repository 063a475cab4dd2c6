"""A fleet's figures in words and rows, the same in the terminal and on the page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from recorders.analysis.fleet.suspects import Machine
from recorders.analysis.fleet.totals import WEEK, Fleet
from recorders.report.formatting import amount, count, moment, percent
from recorders.report.screen import Column, Screen, joined
from recorders.summary.findings import ROOT_CAUSES

_TERMINAL_ROWS = 12
_NAMED_SUSPECTS = 8


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table whose first column is a name, and whose other columns are figures."""

    title: str
    note: str
    headings: Sequence[str]
    #: Each figure is its text, and the number to sort it by.
    rows: Sequence[tuple[str, Sequence[tuple[str, float]]]]
    #: Whether the rows are in order of time, so that the last ones matter most.
    ends_with_latest: bool = False


def headline(fleet: Fleet) -> str:
    """Returns the fleet's size and goodput in a sentence."""
    text = f"{count(fleet.runs, 'run')} used {amount(fleet.accelerator_hours)} accelerator-hours"
    if fleet.goodput is None:
        return f"{text}."
    return f"{text}, and {percent(fleet.goodput)} of those were productive."


def period(fleet: Fleet) -> str:
    """Returns when the first run began and the last one was last seen."""
    if fleet.start is None or fleet.end is None:
        return ""
    return f"{moment(fleet.start)} to {moment(fleet.end)} UTC"


def conclusions(fleet: Fleet) -> Iterator[str]:
    """Yields what cost the most, and which hosts to drain."""
    if fleet.causes and fleet.causes[0].accelerator_hours:
        costliest = fleet.causes[0]
        words = ROOT_CAUSES[costliest.root_cause]
        hours = amount(costliest.accelerator_hours)
        yield f"The costliest cause, at {hours} accelerator-hours: {words}."
    names = [machine.host for machine in fleet.hosts if machine.suspect]
    more = f" and {len(names) - _NAMED_SUSPECTS} more" if names[_NAMED_SUSPECTS:] else ""
    if names:
        yield f"Drain and check {', '.join(names[:_NAMED_SUSPECTS])}{more}."
    else:
        yield "No host is blamed more often than its use explains."
    downtime = amount(fleet.downtime_accelerator_hours)
    if fleet.queue_accelerator_hours is not None:
        yield (
            f"Between attempts, {amount(fleet.queue_accelerator_hours)} accelerator-hours were "
            f"waiting in the queue and {downtime} were other downtime."
        )
    elif fleet.downtime_accelerator_hours:
        yield f"Downtime between attempts, with any queue wait, was {downtime} accelerator-hours."


def suspects(fleet: Fleet) -> list[tuple[str, Sequence[str]]]:
    """Returns the name and the evidence of each suspect host and GPU."""
    machines = (*fleet.hosts, *fleet.gpus)
    return [(_name(machine), machine.evidence) for machine in machines if machine.suspect]


def tables(fleet: Fleet) -> Iterator[Table]:
    """Yields the causes, the failure rates, each grouping, and the blamed hosts and GPUs."""
    yield Table(
        title="Lost by root cause",
        note="What incidents, stragglers and slowdowns cost.",
        headings=("cause", "accel. hours", "incidents", "slow findings"),
        rows=[
            (c.root_cause, [_hours(c.accelerator_hours), *_counts(c.incidents, c.slow_findings)])
            for c in fleet.causes
        ],
    )
    yield Table(
        title="Failures",
        note="Attempts that ended badly, and rollbacks.",
        headings=("class", "failures", "per 1,000 accel. hours"),
        rows=[
            (name, [*_counts(fleet.failures[name]), _hours(rate)])
            for name, rate in fleet.failures_per_1000_accelerator_hours.items()
            if any(fleet.failures.values())
        ],
    )
    for key, groups in fleet.groups.items():
        yield Table(
            title=f"By {key}",
            note="Weighted by accelerator-hours. Effective goodput also takes off slow steps.",
            headings=(key, "goodput", "effective", "accel. hours", "runs"),
            rows=[
                (
                    "(not set)" if group.value is None else group.value,
                    [
                        _share(group.goodput),
                        _share(group.effective_goodput),
                        _hours(group.accelerator_hours),
                        *_counts(group.runs),
                    ],
                )
                for group in groups
            ],
            ends_with_latest=key == WEEK,
        )
    for noun, machines in (("host", fleet.hosts), ("GPU", fleet.gpus)):
        yield Table(
            title=f"Blamed {noun}s",
            note="Bugs and preemptions are not counted. A fault alone makes no suspect.",
            headings=(noun, "failures", "slow findings", "hours"),
            rows=[
                (_name(m), [*_counts(m.failures, m.slow_findings), _hours(m.hours)])
                for m in machines
                if m.failures or m.slow_findings
            ],
        )


def print_fleet(fleet: Fleet, console: Console, *, everything: bool = False) -> None:
    """Prints the conclusions, the suspects and the tables.

    Args:
        fleet: The totals.
        console: Where to print.
        everything: Print every row of a long table.
    """
    screen = Screen(console)
    opening = [Text(headline(fleet), "bold"), Text(period(fleet), "dim")]
    opening += map(screen.text, conclusions(fleet))
    blocks = [[line for sentence in opening for line in screen.sentence(sentence)]]
    for name, evidence in suspects(fleet)[: None if everything else _NAMED_SUSPECTS]:
        sentences = [screen.text(f"Suspect: {name}", "bold red"), *map(screen.text, evidence)]
        blocks.append([line for sentence in sentences for line in screen.sentence(sentence)])
    for table in tables(fleet):
        if not table.rows:
            continue
        shown = table.rows[: None if everything else _TERMINAL_ROWS]
        if table.ends_with_latest:
            shown = table.rows[-len(shown) :]
        columns = [Column(table.headings[0], flexible=True)]
        columns += [Column(heading, "right") for heading in table.headings[1:]]
        rows = [[name, *(text for text, _ in figures)] for name, figures in shown]
        block = [*screen.sentence(screen.text(table.title, "bold")), *screen.table(columns, rows)]
        if hidden := len(table.rows) - len(shown):
            block.append(Text(f"{hidden} more with --all", "dim"))
        blocks.append(block)
    screen.show(joined(blocks))


def _name(machine: Machine) -> str:
    return f"{machine.gpu} in {machine.host}" if machine.gpu else machine.host


def _hours(hours: float) -> tuple[str, float]:
    return amount(hours), hours


def _counts(*numbers: int) -> list[tuple[str, float]]:
    return [(f"{number:,}", number) for number in numbers]


def _share(share: float | None) -> tuple[str, float]:
    return ("-", -1.0) if share is None else (percent(share), share)
