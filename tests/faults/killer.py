"""Forks recording children and kills each at a random moment. Prints how far each had come.

Each thread of a child counts, in shared memory, the calls that have returned.
"""

import json
import mmap
import os
import random
import signal
import sys
import threading
import time

from recorders import Event, measurement

THREADS = 3


def expected(thread, index):
    """What that call records: the event, the step, the name and the values."""
    step = thread * 10**9 + index
    if thread:
        return Event.VALUES, step, None, {f"v{n}": float(step + n) for n in range(index % 4)}
    name = f"phase{index // 50 % 200}"
    return [
        (Event.START_STEP, step, None, {}),
        (Event.START_CUSTOM_BADPUT_EVENT, None, name, {}),
        (Event.END_CUSTOM_BADPUT_EVENT, None, name, {}),
        (Event.START_SECTION, step, name, {}),
        (Event.END_STEP, step, None, {"loss": step / 2, f"x{index // 50 % 400}": -1.0}),
    ][index % 5]


def work(thread, returned, burst):
    # All together stay within the ring, even if it is never drained.
    for index in range(15_000):
        event, step, name, values = expected(thread, index)
        if step is None:
            block = measurement.phase(name)
            if event is Event.START_CUSTOM_BADPUT_EVENT:
                block.__enter__()
            else:
                block.__exit__(None, None, None)
        else:
            measurement.record(event, step, **values, **({"name": name} if name else {}))
        returned[thread] = index + 1
        if index % burst == burst - 1:
            time.sleep(0.001)


def child(run, returned, ready, chance):
    sys.setswitchinterval(chance.choice([0.005, 0.0001]))
    measurement.initialize(
        run=run, drain_seconds=chance.choice([0.002, 0.02, 1]), segments=chance.random() < 0.2
    )
    burst = chance.choice([3, 100, 10**6])
    for thread in range(1, chance.choice([1, THREADS])):
        threading.Thread(target=work, args=(thread, returned, burst)).start()
    os.write(ready, b"!")
    work(0, returned, burst)
    signal.pause()


def main(kills):
    for number in range(kills):
        chance, returned = random.Random(number), memoryview(mmap.mmap(-1, 8 * THREADS)).cast("q")
        wait, ready = os.pipe()
        if not (pid := os.fork()):
            try:
                child(f"kill{number}", returned, ready, chance)
            finally:
                os._exit(1)
        os.close(ready)
        os.read(wait, 1)
        os.close(wait)
        time.sleep(chance.random() * 0.05)
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        print(json.dumps(returned.tolist()), flush=True)
        # Each ring stays in tmpfs until it has been read.
        sys.stdin.readline()


if __name__ == "__main__":
    main(int(sys.argv[1]))
