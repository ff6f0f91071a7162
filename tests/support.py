"""Helpers that tests share."""

import atexit
import functools
import inspect
import json
import multiprocessing
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
REASON = 'reason = "Gives the wrong result."'


def exclude(*ops, when=None, more=""):
    condition = f"when = {{ {when} }}" if when else ""
    return f"[[exclude]]\nops = {json.dumps(ops)}\n{REASON}\n{condition}\n{more}\n"


def drop(name):
    return f'[[drop]]\nid = "{name}"\nreason = "To see what happens without it."\n'


def execute(*command, env=None, cwd=None, timeout=300):
    return subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        encoding="utf-8",
        check=False,
    )


def on_path(folder):
    """The variable that makes a folder's modules importable."""
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.getenv("PYTHONPATH")])])}


def planting(folder, plants):
    """The environment in which each key has the kernel of that name in tests/planted."""
    text = " ".join(f"{key}={name}" for key, name in plants.items())
    return on_path(ROOT / "tests" / "planted") | {"PLANTED": str(folder), "PLANTS": text}


def interruptible():
    """For `preexec_fn`. A shell's background jobs ignore these, and so would their children."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def python(source, *args, **options):
    return execute(sys.executable, "-c", textwrap.dedent(source), *args, **options)


def flagreg(*args, **options):
    return execute(sys.executable, "-m", "flagreg", *args, **options)


def call_in_new_process(function, /, **kwargs):
    """Call a module-level function of a test file. Paths arrive as strings."""
    source = """
        import inspect, json, runpy, sys
        tests, file, name, kwargs = sys.argv[1:]
        sys.path.insert(0, tests)
        inspect.unwrap(runpy.run_path(file)[name])(**json.loads(kwargs))
    """
    file, arguments = function.__code__.co_filename, json.dumps(kwargs, default=str)
    return python(source, ROOT / "tests", file, function.__name__, arguments)


def error_in_fork(function, /, **kwargs):
    """The traceback of a test file's function, or None. torch is imported once for all of them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch"])
    call = function.__code__.co_filename, function.__name__, kwargs
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_error, scratch, *call).result(timeout=300)


def _error(scratch, file, name, kwargs):
    tempfile.tempdir = scratch  # this process runs no exit handler
    try:
        inspect.unwrap(runpy.run_path(file)[name])(**kwargs)
    except BaseException:  # pytest's own failures are no Exception
        return traceback.format_exc()
    return None


def isolated(test):
    """Run a test in a process of its own. A process has one device, and one FlagGems vendor."""

    @functools.wraps(test)
    def wrapper(**kwargs):
        result = call_in_new_process(test, **kwargs)
        assert result.returncode == 0, result.stdout + result.stderr

    return wrapper


def forked(test):
    """As `isolated`, and seconds quicker, for a test that may find torch imported already."""

    @functools.wraps(test)
    def wrapper(**kwargs):
        error = error_in_fork(test, **kwargs)
        assert error is None, error

    return wrapper


@functools.cache
def _parents():
    folder = tempfile.mkdtemp(prefix="flagreg-tests-")
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


def _orphaned(path):
    text = re.sub(r'(?ms)^\[\[patch]]\nname = "fast-launch"$.*?^$', "", path.read_text())
    text = re.sub(r'(?ms)^\[\[exclude]]\nid = "(faster|slow)-.*?^(?=\[|\Z)', "", text)
    return re.sub(r'(?m)^(extends = "(?!shared/kernels)|instead = ).*', "", text)


def write_overlay(folder, body="", extends="gcu300", name="overlay.toml"):
    """A bundled parent has no replay, and no inherited or tuned entry, so no audit moves a test."""
    if (bundled := ROOT / "configs" / f"{extends}.toml").is_file():
        extends = str(_parents() / bundled.name)
        kernels = _parents() / "kernels.toml"
        kernels.write_text(_orphaned(ROOT / "configs" / "shared" / "kernels.toml"))
        Path(extends).write_text(_orphaned(bundled).replace("shared/kernels.toml", kernels.name))
    path = Path(folder, name)
    path.write_text(f'schema = 1\nextends = "{extends}"\n{textwrap.dedent(body)}', encoding="utf-8")
    return path


def places(activation):
    """Each op's calls under an activation, as `(op, via, *why)`, with their count."""
    found = Counter()
    for call in activation.usage()["calls"]:
        found[(call["op"], call["via"], *call["why"])] += call["count"]
    return found


def left_the_device(activation):
    return {call["op"] for call in activation.usage()["calls"] if call["where"] == "host"}


@contextmanager
def launches():
    """The names of the Triton kernels that a block launches."""
    from flagreg.compat.triton_hooks import before_each_launch

    names = []
    with before_each_launch(lambda launch: names.append(launch.get()["name"])) as hooked:
        assert hooked
        yield names


CPU_ARITHMETIC = f'\n[[patch]]\nname = "cpu-arithmetic"\ndtypes = ["int64"]\n{REASON}\n'
