"""Ranks are grouped by their stacks, and where our own threads stand must not part them."""

import faulthandler
import re
import threading
from pathlib import Path

import recorders
from recorders import Recorder, measurement, register_recorder
from recorders.analysis.diagnosis.hangs.stack_groups import group_stacks
from tests.support import eventually

OUR_CODE = f'  File "{Path(recorders.__file__).parent}/'


@register_recorder("own-threads")
class Quiet(Recorder):
    def export(self, update):
        pass


def dump_threads():
    """Returns each thread's lines from faulthandler, which does not leave out our threads."""
    with open("dump.txt", "w") as file:
        faulthandler.dump_traceback(file, all_threads=True)
    return [block.splitlines() for block in Path("dump.txt").read_text().strip().split("\n\n")]


def as_dump(*threads):
    return "\n\n".join("\n".join(lines) for lines in threads) + "\n"


def test_our_own_threads_do_not_part_two_ranks_but_a_users_thread_does():
    def stacks_at_rest():
        """The main thread and ours, once ours have started up and so make no difference."""
        threads = dump_threads()
        ids = {t.ident for t in threading.enumerate() if t.name.startswith("recorders-")}
        main = next(lines for lines in threads if lines[0].startswith("Current thread"))
        ours = [t for t in threads if int(re.search("0x[0-9a-f]+", t[0])[0], 16) in ids]
        # One that waits in the standard library is left out whoever owns it, and proves nothing.
        in_our_code = [lines for lines in ours if lines[1].startswith(OUR_CODE)]
        groups = group_stacks({0: as_dump(main), 1: as_dump(*ours, main)})
        return in_our_code and len(groups) == 1 and (main, in_our_code[0])

    with measurement.initialize(run="r", recorder_type="own-threads"):
        main, (heading, _, *callers) = eventually(stacks_at_rest, seconds=15)
    users = [heading, '  File "/app/loader.py", line 1 in read', *callers]
    assert len(group_stacks({0: as_dump(main), 1: as_dump(users, main)})) == 2
