"""The GIL timer and the handlers of fatal signals leave native code, and the job, unharmed."""

import signal
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.support import python

pytestmark = pytest.mark.slow

PRELUDE = """
import ctypes, faulthandler, glob, os, signal, sys, time
from recorders import Event, measurement
from recorders.capture import gil_dump, native_calls, pipeline

def start(dump_seconds=0.1, abort_seconds=None, **keys):
    pipeline.gil_limits = lambda config: (dump_seconds, abort_seconds)
    running = measurement.initialize(run="r", drain_seconds=0.02, **keys)
    running.flush()
    return running._pipeline.parts.stacks.timer

def native():
    ctypes.PyDLL(None).usleep(400_000)  # It keeps the GIL.

def dumps():
    return open(glob.glob("runs/r/*.stacks")[0]).read()
"""


def run(source):
    return python(PRELUDE + textwrap.dedent(source))


def assert_ends_quietly(source):
    result = run(source)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_dump_that_crashes_leaves_the_job_running():
    assert_ends_quietly("""
        start()._writer.address = 8
        while dumps().count("Timeout (") < 2:
            native()
    """)


def test_dumps_of_a_thread_that_runs_python_leave_the_job_running():
    assert_ends_quietly("""
        import ast, copy, pprint
        start(0.005)
        tree = ast.parse("(" * 15 + "x" + " + 1)" * 15)
        sys.setswitchinterval(0.03)  # Our threads then wait longer for the GIL than the timer does.
        while dumps().count("Timeout (") < 20:
            for _ in range(20):
                pprint.pformat(ast.dump(copy.deepcopy(tree)))
    """)


def test_a_dump_changes_no_reference_count_in_the_job():
    # The dump fills the pipe, and is ended in the middle of a frame.
    assert_ends_quietly("""
        import fcntl, termios
        timer = start()
        reader, writer = os.pipe()
        room = fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
        gil_dump._TIMEOUT_SECONDS = 1
        source = "def recurse(depth): recurse(depth - 1) if depth else native()"
        exec(compile(source, "long" * 100, "exec"))
        before = sys.getrefcount(recurse.__code__)
        timer.write_to(writer)
        time.sleep(0.2)
        written = ctypes.c_int()
        while written.value < room - 1000:
            recurse(room // 100)
            fcntl.ioctl(reader, termios.FIONREAD, written)
        measurement.shutdown()
        timer.join()
        assert sys.getrefcount(recurse.__code__) == before
    """)


def test_a_dump_sends_the_job_no_signal_and_leaves_it_no_child():
    assert_ends_quietly("""
        timer = start()
        for number in (signal.SIGCHLD, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)):
            signal.signal(number, print)
        while "in native" not in dumps():
            native()
        measurement.shutdown()
        timer.join()
        try:
            print(os.waitpid(-1, os.WNOHANG | 0x40000000))  # With __WALL it sees every kind.
        except ChildProcessError:
            pass
    """)


def test_a_dump_that_blocks_does_not_hold_up_the_abort():
    result = run("""
        gil_dump._TIMEOUT_SECONDS = 1
        pause = ctypes.cast(ctypes.CDLL(None).pause, ctypes.c_void_p).value
        start(1, 1)._writer.address = pause
        time.sleep(0.5)
        ctypes.PyDLL(None).pause()
    """)
    assert (result.returncode, result.stderr) == (1, "")


def test_changes_of_user_or_group_do_not_run_the_timer_down():
    assert_ends_quietly("""
        start(60, 120)
        for _ in range(200):
            os.setegid(os.getegid())
            time.sleep(0.001)
        assert not dumps()
    """)


def test_the_timer_works_after_a_change_of_group():
    assert_ends_quietly("""
        start()
        os.setegid(os.getegid())
        time.sleep(0.3)
        while "in native" not in dumps():
            native()
    """)


def test_a_job_that_closes_the_timers_descriptors_is_not_aborted():
    assert_ends_quietly("""
        timer = start(2, 20)
        for descriptor in [countdown.poll.fd for countdown in timer._countdowns]:
            os.close(descriptor)
        timer.join()
    """)


def test_a_stack_overflow_in_the_thread_that_initialized_is_dumped():
    result = run("""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        start(60)
        faulthandler._stack_overflow()
    """)
    assert result.returncode == -signal.SIGSEGV
    (stacks,) = Path("runs/r").glob("*.stacks")
    assert "Segmentation fault" in stacks.read_text()


@pytest.mark.parametrize("measurements", [1, 2])
def test_take_faulthandler_gives_the_users_own_file_back(measurements):
    result = run(f"""
        faulthandler.enable(open("crash.log", "w"))
        for _ in range({measurements}):
            start(60, take_faulthandler=True)
        measurement.shutdown()
        faulthandler._sigsegv()
    """)
    assert (result.returncode, result.stderr) == (-signal.SIGSEGV, "")
    assert "Segmentation fault" in Path("crash.log").read_text()


HANDLE_SIGSEGV = """
libc = ctypes.CDLL(None)
libc.signal(signal.SIGSEGV, libc.getpid)
"""


def test_a_native_handler_of_sigsegv_that_is_set_later_outlasts_the_measurement():
    assert_ends_quietly(
        f"start(60){HANDLE_SIGSEGV}measurement.shutdown()\nsignal.raise_signal(signal.SIGSEGV)"
    )


def test_a_runtime_that_uses_sigsegv_keeps_its_handler():
    subprocess.run(
        ["cc", "-shared", "-Wl,-soname,libjvm.so", "-o", "libjvm.so", "-xc", "/dev/null"],
        check=True,
    )
    assert_ends_quietly(
        f"ctypes.CDLL('./libjvm.so'){HANDLE_SIGSEGV}start(60)\nsignal.raise_signal(signal.SIGSEGV)"
    )


def test_with_shadow_stacks_there_is_no_timer_and_an_abort_says_so():
    result = run("""
        os.environ["GLIBC_TUNABLES"] = "glibc.cpu.hwcaps=SHSTK"
        assert start(abort_after_seconds=600) is None
    """)
    assert result.returncode == 0 and "while native code holds the GIL" in result.stderr
