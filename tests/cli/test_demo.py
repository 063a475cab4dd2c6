"""`recorders demo`, from this checkout and as users install it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from click.testing import CliRunner

import recorders
from recorders.capture import hot_path
from recorders.cli import main
from recorders.testing import CloudMonitoringEmulator
from tests.support import ROOT, cli, python


def run(*arguments, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(arguments, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_the_demo_trains_is_killed_resumes_and_reports():
    # A user's own settings must not send the demo elsewhere.
    settings = {"RECORDERS_OVERLAY": '{"recorder_type": "log"}', "RANK": "3", "WORLD_SIZE": "4"}
    result = cli("demo", "--steps=200", "--dir=kept", env=settings, timeout=300)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    for text in ("SIGKILL", "goodput_time", "WASTED_PROGRESS", "no write was refused"):
        assert text in result.stdout
    first, *_, last = map(float, re.findall(r"loss (\d\.\d+)[;.]", result.stdout))
    assert last < 0.7 * first
    (run_dir,) = Path("kept").iterdir()
    summary = recorders.summarize(run_dir)
    killed, resumed = summary.attempts
    assert (killed.outcome, resumed.outcome, resumed.last_step) == ("killed", "completed", 200)
    assert resumed.first_step % 40 == 1 and killed.last_step >= 96
    assert f"Resumed from the checkpoint at step {resumed.first_step}," in result.stdout


@pytest.mark.slow
def test_the_demo_fails_if_a_write_is_refused(monkeypatch):
    create = CloudMonitoringEmulator.__init__
    monkeypatch.setattr(
        CloudMonitoringEmulator, "__init__", lambda self: create(self, clock=lambda: 0.0)
    )
    result = CliRunner().invoke(main, ["demo", "--steps=100"])
    assert result.exit_code == 1 and "writes were refused" in result.output


def test_a_directory_that_cannot_be_made_is_refused_before_training():
    Path("file").touch()
    result = CliRunner().invoke(main, ["demo", "--dir=file/runs"])
    assert result.exit_code == 2 and "cannot be created" in result.output


def test_without_the_extra_the_demo_says_what_to_install():
    source = "import sys; sys.modules['grpc'] = None; import recorders.__main__"
    result = python(source, "demo")
    assert result.returncode == 2 and "pip install" in result.stderr and "[gcp]" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("has_compiler", [True, False], ids=["compiler", "no compiler"])
def test_the_demo_runs_when_installed_outside_the_checkout(
    source, has_compiler, tmp_path, monkeypatch
):
    if has_compiler and hot_path.python_reason:
        pytest.skip(hot_path.python_reason)
    if not has_compiler:
        monkeypatch.setenv("CC", "no-such-compiler")
    if source == "git" and not shutil.which("git"):
        pytest.skip("git is not installed")
    copy = tmp_path / "copy"
    for name in ("recorders", "trainer_hooks", "tools"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    # To need no network, the new environment borrows this one's dependencies. A directory named
    # in a .pth file has its own .pth files ignored, and so the editable install is not borrowed.
    venv.create("env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    interpreter = tmp_path / "env/bin/python"
    if source == "wheel":
        # From the source distribution, as a package index would have it.
        build = (sys.executable, "-m", "hatchling", "build", "-d", tmp_path, "-t")
        run(*build, "sdist", cwd=copy)
        (sdist,) = tmp_path.glob("*.tar.gz")
        run("tar", "xf", sdist)
        run(*build, "wheel", cwd=sdist.name.removesuffix(".tar.gz"))
        (target,) = tmp_path.glob("*.whl")
        assert ("-cp310-abi3-" if has_compiler else "-py3-none-any") in target.name
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for arguments in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "All")):
            run("git", *identity, *arguments, cwd=copy)
        target = f"git+{copy.as_uri()}"
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
    run(interpreter, "-m", "pip", "install", *offline, target)
    shutil.rmtree(copy)
    assert str(packages) in run(interpreter, "-c", "import recorders; print(recorders.__file__)")
    reason = run(
        interpreter, "-c", "from recorders.capture.hot_path import *; print(python_reason)"
    )
    assert ("None" if has_compiler else "was not built") in reason
    assert "no write was refused" in run("env/bin/recorders", "demo", "--steps=100")
