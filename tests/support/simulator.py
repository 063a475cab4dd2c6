"""Seeded histories of a training job whose breakdown is known by construction.

The simulator notes what each stretch of time is as it spends it, and knows the true typical times.
It uses nothing of the ledger but the types that a journal is written from.
"""

import random
from collections import Counter
from dataclasses import dataclass, field

from recorders.events import PHASES, Event
from recorders.job.model import Job
from tests.support.scripted import EPOCH_NS, SECOND, Script, make_header, phase_events, write_run

NEVER = float("inf")


@dataclass(frozen=True)
class Scenario:
    """Times are seconds; chances are for each step, failure or attempt."""

    steps: int = 2000
    end_step: bool = True
    step: float = 2.0
    #: The sigma of the log-normal factor on every step and phase.
    noise: float = 0.0
    #: Every so many steps, one takes this much longer, as when it collects rollouts.
    rollouts_every: int = 0
    rollouts: float = 90.0
    accelerator_init: float = 20.0
    training_preparation: float = 15.0
    checkpoint_restore: float = 12.0
    compilation: float = 0.0
    #: What the first step of an attempt takes beyond the typical.
    warm_up: float = 30.0
    data_loading: float = 0.1
    #: Between `END_STEP` and whatever comes next.
    unlabelled: float = 0.02
    checkpoint_save: float = 8.0
    save_every: int = 100
    #: A save blocks twice, and goes on in a background thread.
    async_saves: bool = False
    evaluation: float = 20.0
    evaluate_every: int = 0
    #: The loader's phase is left for the next step to end.
    unclosed: float = 0.0
    prefetch_thread: bool = False
    between_failures: float = NEVER
    downtime: float = 120.0
    #: A failure is a hang until the job is killed; an attempt dies before or in its first step.
    hangs: float = 0.0
    early_deaths: float = 0.0
    #: A step or phase stalls and recovers; the job goes back to its checkpoint.
    stalls: float = 0.0
    stall: float = 600.0
    rollbacks: float = 0.0
    #: An attempt's wall clock jumps by an hour, and the most that a host's clock is off.
    clock_jumps: float = 0.0
    skew: float = 0.0
    world_sizes: tuple[int, ...] = (8,)


@dataclass
class TrueIncident:
    """An incident as it really was, in nanoseconds."""

    kind: str
    attempt: int
    notice: int = 0
    downtime: int = 0
    startup: int = 0
    restore: int = 0
    redone: int = 0
    redone_steps: int = 0


@dataclass
class History:
    #: The leader's processes, each a header and entries with times on its own clock.
    processes: list = field(default_factory=list)
    nanoseconds: Counter = field(default_factory=Counter)
    incidents: list = field(default_factory=list)
    outcomes: list = field(default_factory=list)
    accelerator_hours: float = 0.0
    checkpoints: int = 0

    @property
    def goodput(self):
        return self.nanoseconds["productive"] / self.nanoseconds.total()

    def write(self, run_dir):
        return write_run(self.processes, run_dir)


def simulate(scenario, seed=0, *, events=True):
    """Runs the job to its last step. Without `events`, only the truth is kept, which is faster."""
    return _Job(scenario, seed, events).run()


class _Death(Exception):
    """Ends an attempt."""


@dataclass
class _Step:
    number: int
    first: bool
    #: Seconds.
    typical: float
    self_ns: int = 0
    stalled: bool = False


class _Job:
    def __init__(self, scenario, seed, events):
        self.plan, self.events, self.history = scenario, events, History()
        # Failures have their own stream, so one seed gives the same ones under any interval.
        self.dice, self.fate = random.Random(seed), random.Random(f"failures {seed}")
        self.now = 0
        #: The next step after a restore, and each step that stands, with its productive time.
        self.resume, self.kept = 0, []
        self.samples = Counter()
        #: The incidents that start-up, and steps that are done again, belong to.
        self.restarting = self.redoing = None

    def run(self):
        history = self.history
        while "completed" not in history.outcomes[-1:]:
            began = self.now
            if history.outcomes:
                down = round(self.plan.downtime * self.fate.uniform(0.5, 1.5) * SECOND)
                self.now += down
                history.nanoseconds["restart"] += down
                self.restarting.downtime = down
            size = self.fate.choice(self.plan.world_sizes)
            history.outcomes.append(self.attempt(size))
            history.accelerator_hours += size * (self.now - began) / 3600e9
        history.nanoseconds["productive"] = sum(self_ns for _, self_ns in self.kept)
        assert history.nanoseconds.total() == self.now
        return history

    def attempt(self, world_size):
        plan, fate, index = self.plan, self.fate, len(self.history.outcomes)
        self.open, self.current, self.stepped = [], None, False
        self.notice, self.saved_after, self.rolling_back, self.restored = 0, None, False, 0
        self.boot = self.now - self.dice.randrange(1, 10**6) * SECOND
        life = plan.between_failures * fate.expovariate(1)
        if fate.random() < plan.early_deaths:
            set_up = plan.accelerator_init + plan.training_preparation + plan.checkpoint_restore
            life = fate.uniform(0, set_up + plan.compilation + plan.warm_up)
        self.fuse = self.now + life * SECOND
        self.hangs = fate.random() < plan.hangs
        outcome = "killed" if self.hangs else fate.choice(("killed", "failed", "terminated"))

        error, jump = round(self.dice.uniform(-1, 1) * plan.skew * SECOND), 0
        if self.dice.random() < plan.clock_jumps:
            # Either the clock goes wrong during the attempt, or it is put right.
            jump = self.dice.choice((-3600, 3600)) * SECOND
            error -= self.dice.choice((0, jump))
        offset = EPOCH_NS + self.boot + error
        job = Job("simulated", world_size=world_size, host=f"host-{index}", pid=1000 + index)
        header = make_header(job, start_ns=self.now - self.boot, offset_ns=offset, serial=index)
        self.script = Script(header)
        follows = self.history.processes[-1][0].id if index else None
        self.history.processes.append((header, self.script.entries))
        self.record(Event.START_JOB)
        self.record(Event.HEARTBEAT, details={"follows": follows, "clock_shift_ns": jump})
        try:
            self.train()
        except _Death:
            self.die(outcome, index)
            return outcome
        self.finish_step()
        self.record(Event.END_JOB)
        return "completed"

    def train(self):
        plan, dice = self.plan, self.dice
        self.phase("accelerator_init")
        with_restore = ("checkpoint_restore",) if self.resume else ()
        self.phase("training_preparation", inner=with_restore)
        if plan.compilation:
            self.phase("compilation")
        step = self.resume
        while step < plan.steps:
            self.phase("data_loading", close=dice.random() >= plan.unclosed)
            self.step(step)
            step += 1
            if plan.evaluate_every and step % plan.evaluate_every == 0:
                self.phase("evaluation", inner=("sdc_check",))
            if step % plan.save_every == 0:
                self.save(step)
            if self.resume < step < plan.steps and dice.random() < plan.rollbacks:
                self.phase("checkpoint_restore")
                step = self.resume
                self.rolling_back = True

    def save(self, step):
        if self.plan.async_saves:
            self.phase("checkpoint_save")
            self.record(Event.START_CHECKPOINT_SAVE, thread=2)
        try:
            self.phase("checkpoint_save")
        finally:
            if self.plan.async_saves:
                self.record(Event.END_CHECKPOINT_SAVE, thread=2)
        self.resume = step

    def step(self, number):
        plan, history = self.plan, self.history
        self.finish_step()
        if self.rolling_back:
            self.redoing = TrueIncident("rollback", len(history.outcomes), restore=self.restored)
            history.incidents.append(self.redoing)
        if self.rolling_back or not self.stepped:
            while self.kept and self.kept[-1][0] >= number:
                self.waste(self.kept.pop()[1], self.redoing)
        self.rolling_back, self.restored = False, 0
        self.record(Event.START_STEP, number)
        typical = plan.step
        if plan.rollouts_every and number % plan.rollouts_every == 0:
            typical += plan.rollouts
        self.current = _Step(number, first=not self.stepped, typical=typical)
        self.stepped = True
        if plan.prefetch_thread:
            self.record(Event.START_DATA_LOADING, thread=1)
        self.work("step", typical, plan.warm_up if self.current.first else 0)
        self.samples["step"] += 1
        if plan.prefetch_thread:
            self.record(Event.END_DATA_LOADING, thread=1)
        if plan.end_step:
            self.record(Event.END_STEP, number)
            self.finish_step()
            self.count("other", self.wait(round(plan.unlabelled * SECOND)))

    def finish_step(self, died=None):
        step, self.current = self.current, None
        if step is None:
            return
        self_ns = step.self_ns
        if step.first and not step.stalled:
            excess = max(0, self_ns - round(step.typical * SECOND))
            self.history.nanoseconds["program_startup"] += excess
            if self.restarting:
                self.restarting.startup += excess
            self_ns -= excess
        if died:
            self.waste(self_ns, died)
        else:
            self.kept.append((step.number, self_ns))

    def waste(self, self_ns, incident):
        self.history.nanoseconds["wasted_progress"] += self_ns
        incident.redone += self_ns
        incident.redone_steps += 1

    def phase(self, name, inner=(), close=True):
        start, end, label = phase_events(name)
        self.record(start, name=label)
        self.open.append((name, end, label))
        for nested in inner:
            self.phase(nested)
        self.work(name, getattr(self.plan, name, 3.0))
        self.open.pop()
        self.ended(name)
        if close:
            self.record(end, name=label)

    def ended(self, name):
        self.samples[name] += 1
        if name == "checkpoint_save" and self.saved_after != self.samples["step"]:
            self.saved_after = self.samples["step"]
            self.history.checkpoints += 1

    def work(self, name, typical, extra=0):
        """Spends the time of one step or phase, which may stall, hang or be cut short."""
        plan, dice, typical = self.plan, self.dice, round(typical * SECOND)
        length = typical * dice.lognormvariate(0, plan.noise) if plan.noise else typical
        length = round(length + extra * SECOND)
        # A stall only has a true length where there is a typical time to compare it with.
        known = self.samples[name] > 8
        bar = max(60 * SECOND, 12 * typical) if known and not extra else 1800 * SECOND
        stuck = bar + round(plan.stall * dice.uniform(0.5, 1.5) * SECOND) if known else 0
        if stuck and dice.random() < plan.stalls and self.now + stuck < self.fuse:
            self.stall(name, typical, stuck)
            incident = TrueIncident("stall", len(self.history.outcomes), notice=stuck - typical)
            self.history.incidents.append(incident)
        elif self.now + length <= self.fuse:
            self.count(name, self.wait(length))
        elif stuck and self.hangs:
            self.stall(name, typical, stuck)
            self.notice = stuck - typical
            raise _Death
        else:
            self.count(name, self.wait(max(0, round(self.fuse) - self.now)))
            raise _Death

    def stall(self, name, typical, length):
        for _ in range(length // (60 * SECOND)):
            self.wait(60 * SECOND)
            self.record(Event.HEARTBEAT)
        self.wait(length % (60 * SECOND))
        self.history.nanoseconds["stall"] += length - typical
        self.count(name, typical)
        if name == "step":
            self.current.stalled = True

    def wait(self, length):
        self.now += length
        return length

    def count(self, name, length):
        if name == "step":
            self.current.self_ns += length
            return
        custom = name if name == "other" or name in PHASES else f"custom:{name}"
        self.history.nanoseconds["program_startup" if name == "compilation" else custom] += length
        if name == "checkpoint_restore" and self.stepped:
            self.restored += length
        elif self.restarting and name == "checkpoint_restore":
            self.restarting.restore += length
        elif self.restarting and not self.stepped:
            self.restarting.startup += length

    def die(self, outcome, index):
        if outcome == "killed":
            self.record(Event.HEARTBEAT)
        elif outcome == "terminated":
            self.record(Event.EXIT, details={"signal": "SIGTERM"})
        else:
            for name, end, label in reversed(self.open):
                self.record(end, name=label)
                self.ended(name)
            self.record(Event.FAILURE, details={"type": "RuntimeError", "message": "simulated"})
            self.record(Event.END_JOB)
        incident = TrueIncident("restart", index, notice=self.notice)
        self.finish_step(died=incident)
        self.history.incidents.append(incident)
        self.restarting = incident
        if self.stepped:
            self.redoing = incident

    def record(self, event, step=None, **more):
        if self.events:
            self.script.now = self.now - self.boot
            self.script.record(event, step, **more)
