"""The plugin for vLLM and SGLang, and what the processes of one job may share. No server is run."""

import io
import os
import pkgutil
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest
import tomli
import torch
from support import ROOT, exclude, forked, python, write_overlay

from flagreg.dispatch import activation
from flagreg.launch import child, settings
from flagreg.rules.check import check

GROUPS = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]


def load_as_vllm():
    """vLLM calls each plugin with no arguments, in every process, and perhaps more than once."""
    for _ in range(2):
        for target in GROUPS["vllm.general_plugins"].values():
            pkgutil.resolve_name(target)()


def load_as_sglang():
    """SGLang logs a plugin's `Exception`, and goes on."""
    for target in GROUPS["sglang.srt.plugins"].values():
        with suppress(Exception):
            pkgutil.resolve_name(target)()


def with_a_vendors_stack(folder):
    """Leaves the simulator's device and driver in this process, to pose as a vendor's."""
    from flagreg.device.accelerator import Accelerator
    from flagreg.providers.flag_gems import launching
    from flagreg.sim import machine

    launching.relaunch_problem = lambda: None  # this driver's launcher takes any arguments
    for tool in ("gcu-compiler-opt", "gcu-compiler-compile"):
        (path := Path(folder, "bin", tool)).parent.mkdir(exist_ok=True)
        path.touch()
    os.environ.update(TRITON_GCU_PATH=str(folder), FLAGGEMS_CACHE_DIR=f"{folder}/cache")
    vendor = Accelerator(check("gcu300").manifest)
    machine.start(vendor.device, vendor.provider)


@pytest.mark.parametrize("value", [{}, {"FLAGREG_MANIFEST": " "}])
def test_the_plugin_does_nothing_without_the_variable(value):
    (target,) = {target for group in GROUPS.values() for target in group.values()}
    source = f"""
        import pkgutil, sys
        finders = list(sys.meta_path)
        pkgutil.resolve_name("{target}")()
        print({{"torch", "pydantic"}} & {{*sys.modules}}, finders == sys.meta_path)
    """
    assert python(source, env=value).stdout == "set() True\n"


def tune_in_a_fork(key):
    """Stores a tuning result, as a forked worker would."""
    import triton

    if (pid := os.fork()) == 0:
        try:
            store(key, triton.Config({"BLOCK": 1}))
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def store(key, config):
    sys.modules["flag_gems.utils.libentry"].libcache["planted"][(key,)] = config


def stored_keys(folder):
    (path,) = folder.glob("config_cache/*.db")
    database = sqlite3.connect(path)
    ((table,),) = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
    return [key for (key,) in database.execute(f'SELECT key_0 FROM "{table}"')]


@forked
def test_a_server_gets_the_manifest_and_its_forked_workers_their_own_caches(tmp_path):
    import triton

    with_a_vendors_stack(tmp_path)
    os.chdir(tmp_path)
    os.environ["FLAGREG_MANIFEST"] = write_overlay(tmp_path, exclude("neg")).name
    load_as_vllm()
    load_as_sglang()
    (act,) = activation._open
    assert act.audit() == []
    assert os.environ["FLAGREG_MANIFEST"] == str(Path(tmp_path, "overlay.toml").resolve())

    launched, x = [], torch.tensor([-1.0]).to("flagos")
    triton.knobs.runtime.launch_enter_hook.add(lambda data: launched.append(data.get()["name"]))
    assert (x.abs().item(), x.neg().item(), launched) == (1, 1, ["abs_func_kernel_rank_1"])

    store(1, triton.Config({"BLOCK": 1}))
    tune_in_a_fork(2)
    tune_in_a_fork(3)
    assert stored_keys(Path(tmp_path, "cache")) == [1]
    assert stored_keys(Path(tmp_path, "cache", "worker-1")) == [2, 3]


@forked
def test_a_bad_manifest_or_a_broken_stack_stops_even_sglang(tmp_path):
    os.environ["FLAGREG_MANIFEST"] = "gcu30"
    with pytest.raises(SystemExit, match=r"(?s)FLAGREG_MANIFEST.*did you mean .* `gcu300`"):
        load_as_sglang()
    with_a_vendors_stack(tmp_path)
    os.environ["FLAGREG_MANIFEST"] = "gcu300"
    del sys.modules["triton.backends.enflame.toolkit"].device_name
    with pytest.raises(SystemExit, match=r"cannot activate gcu300: .*toolkit\.device_name"):
        load_as_sglang()


@forked
def test_a_front_end_with_no_device_goes_on(tmp_path):
    os.environ.update(FLAGREG_MANIFEST="gcu300", FLAGGEMS_CACHE_DIR=str(tmp_path))
    sys.stderr = printed = io.StringIO()
    load_as_vllm()
    assert printed.getvalue().count("gcu300 is inactive: the Triton plugin is not installed") == 1


@forked
def test_on_rocm_nothing_starts_hip_before_the_program_does(tmp_path):
    def start_hip():
        raise AssertionError("a process that is forked after this cannot use the GPU")

    torch.version.hip, queued = "7.0", len(torch.cuda._queued_calls)
    torch.cuda.device_count = torch.cuda.is_available = start_hip
    os.environ.update(FLAGREG_MANIFEST="gfx950", FLAGGEMS_CACHE_DIR=str(tmp_path))
    load_as_vllm()
    assert not child.start(
        settings.for_manifest(check("gfx950").manifest, simulate=False), now=False
    )
    ((activate, _),) = torch.cuda._queued_calls[queued:]
    with pytest.raises(SystemExit, match="forked after this"):
        activate()


def test_processes_that_run_together_never_share_a_tuning_cache(tmp_path):
    source = """
        import os, sys
        from flagreg.compat.changes import Changes
        from flagreg.providers.flag_gems import caches
        caches.use_own(Changes(), os.environ.get("LOCAL_RANK"))
        print(os.environ["FLAGGEMS_CACHE_DIR"], flush=True)
        sys.stdin.read()
    """
    running = []

    def start(inherited=".", **env):
        env = os.environ | env | {"FLAGGEMS_CACHE_DIR": str(tmp_path / inherited)}
        command, pipe = [sys.executable, "-c", textwrap.dedent(source)], subprocess.PIPE
        running.append(subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True))
        return os.path.relpath(running[-1].stdout.readline().strip(), tmp_path)

    try:
        assert [start(), start(), start(LOCAL_RANK="0")] == [".", "worker-1", "rank-0"]
        assert start("rank-0", LOCAL_RANK="0") == "worker-2"  # a rank's own child
        running[1].kill()
        running[1].wait()
        assert start() == "worker-1"
    finally:
        for process in running:
            process.communicate()
