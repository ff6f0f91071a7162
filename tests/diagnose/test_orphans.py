"""However a tool is killed, the processes that it started end too."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import interruptible

from flagreg.testing.processes import is_alive

# One child has left the session, one its parent too, and one the session and its environment.
PROGRAM = """
import os, subprocess, time
def start(command, **options):
    return subprocess.Popen(command, shell=True, start_new_session=True, **options).pid
pids = [os.getpid(), start("exec sleep 100"), start("exec /bin/sleep 100", env={})]
subprocess.run("sleep 100 & echo $! > daemon", shell=True, start_new_session=True)
with open("draft", "w") as file:
    print(*pids, open("daemon").read(), file=file)
os.rename("draft", "pids")
time.sleep(100)
"""
POOL = f"""
from flagreg.testing.pool import Pool

def task(worker):
    exec({PROGRAM!r}, {{}})

if __name__ == "__main__":
    with Pool(2) as pool:
        list(pool.map(lambda worker, _: worker.call(task), [0]))
"""


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize(
    ("tool", "name"),
    [
        ("diagnose", "SIGTERM"),
        ("diagnose", "SIGHUP"),
        ("diagnose", "SIGKILL"),
        ("tune", "SIGKILL"),
        ("pool", "SIGKILL"),
    ],
)
def test_no_process_outlives_the_tool(bare, tmp_path, tool, name):
    (tmp_path / "pool.py").write_text(POOL)
    (scratch := tmp_path / "scratch").mkdir()
    command = ["-m", "flagreg", tool, bare, "--", sys.executable, "-c", PROGRAM]
    with subprocess.Popen(
        [sys.executable, *(["pool.py"] if tool == "pool" else command)],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        start_new_session=True,
        preexec_fn=interruptible,
    ) as process:
        assert soon((tmp_path / "pids").exists)
        pids = set(map(int, (tmp_path / "pids").read_text().split()))
        assert sum(map(is_alive, pids)) == 4
        pids |= {child.pid for child in psutil.Process(process.pid).children(recursive=True)}
        os.killpg(process.pid, getattr(signal, name))
    assert soon(lambda: not any(map(is_alive, pids)))
    assert not [path for path in scratch.rglob("*") if path.is_file()]
