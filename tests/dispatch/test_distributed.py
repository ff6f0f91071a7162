"""`torch.distributed` on a device that has no collective library."""

import sys
from pathlib import Path

import pytest
import toys
from support import flagreg, forked

from flagreg import activate

PROGRAM = Path(__file__).with_name("distributed_program.py")
LAUNCHER = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"


def two_ranks(options, *arguments):
    ran = flagreg("run", *options, "--", *LAUNCHER, "--nproc-per-node=2", PROGRAM, *arguments)
    assert (ran.returncode, ran.stdout.count("agrees")) == (0, 2), ran.stderr


def test_ddp_and_fsdp_agree_with_one_process_and_resume_from_a_checkpoint(tmp_path):
    two_ranks(["gcu300", "--simulate", "--max-host-calls=0"], tmp_path)


@pytest.mark.long
def test_they_do_on_a_runtime_whose_streams_lag(tmp_path):
    two_ranks([toys.manifest(tmp_path)], tmp_path / "checkpoint", "gloo")


@pytest.mark.long
def test_they_do_when_compiled(tmp_path):
    two_ranks(
        ["gcu300", "--simulate", f"--usage={tmp_path}/usage"], tmp_path / "saved", "--compile"
    )
    assert '"via": "compiled"' in (tmp_path / "usage").read_text()


@forked
def test_a_vendors_backend_is_preferred_whenever_it_is_registered():
    import torch.distributed as dist

    def backends(asked):
        return dist.BackendConfig(asked).get_device_backend_map()

    with activate("gcu300", simulate=True, strict=True):
        assert backends("undefined") == {"cpu": "gloo", "flagos": "gloo"}
        dist.Backend.register_backend("eccl", print, devices=["flagos"])
        assert backends("undefined") == {"flagos": "eccl"}
        assert backends("cpu:gloo,flagos:eccl")["flagos"] == "eccl"
        assert backends("gloo")["flagos"] == "gloo"
    assert dist.get_default_backend_for_device("flagos") == "eccl"
    assert "flagos" not in backends("gloo")
