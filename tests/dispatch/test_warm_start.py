"""The `tuned-configs` patch, `flagreg warm`, and the folder that it fills."""

import json
import os
import pty
import shutil
import sys

import pytest
import torch
from support import flagreg as command
from support import python, write_overlay
from targets import BOTH, on

import flagreg
from flagreg import FlagregWarning, files, progress
from flagreg.compat import triton_hooks, triton_launch
from flagreg.device import warm_cache
from flagreg.review.results.warm import Index


def tuned(*choices):
    rows = (
        f'{{ kernel = "scale", dtype = "{dtype}", sizes = [{size}], '
        f"config = {{ BLOCK = {block}, num_warps = 4, num_stages = 3 }} }}"
        for dtype, size, block in choices
    )
    return f'[[patch]]\nname = "tuned-configs"\nreason = "Speed."\nchoices = [{", ".join(rows)}]\n'


@pytest.fixture
def blocks(simulator, monkeypatch):
    """Launches a tuned kernel, and gives the block of each launch. Timing it would fail."""
    import triton
    import triton.language as tl

    monkeypatch.setattr(triton.runtime.Autotuner, "do_bench", lambda *args, **kwargs: 1 / 0)
    configs = [triton.Config({"BLOCK": block}) for block in (16, 32, 64, 128)]

    @triton.autotune(configs, key=["count"])
    @triton.jit
    def scale(x, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, 2 * tl.load(x + at, at < count), at < count)

    def launch(count, dtype=torch.float32):
        x, seen = torch.ones(count, dtype=dtype).to("flagos"), []
        with triton_hooks.before_each_launch(lambda each: seen.append(each.get()["arguments"])):
            scale[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, count)
        assert x.cpu().tolist() == [2] * count
        return [each["BLOCK"] for each in seen]

    return launch


def test_a_tuner_takes_the_nearest_choice_and_times_nothing(activate, blocks):
    choices = [("float32", 10, 32), ("float32", 1000, 128), ("bfloat16", 10, 64)]
    activation = activate(tuned(*choices, ("float32", 60, 48)))  # the tuner does not offer 48
    assert [blocks(n) for n in (3, 60, 200)] == [[32], [32], [128]]
    assert blocks(900, torch.float16) == [64]
    activation.close()
    with pytest.raises(ZeroDivisionError):
        blocks(3)
    activate(tuned())
    assert blocks(3) == [16]


def test_a_choice_may_leave_settings_out(activate, blocks):
    activate(tuned(("float32", 10, 64)).replace(", num_stages = 3", ""))
    assert blocks(10) == [64]


@on(*BOTH)
def test_generated_kernels_take_the_tile_until_the_patch_is_undone(target):
    x, seen = torch.arange(5000.0), []
    drop = '[[drop]]\nid = "tuned-configs"\nreason = "Replaced."\n' * (target.manifest == "sm90")
    for tile in ("pointwise-tile = 2048\n", ""):
        path = write_overlay(target.folder, f'{drop}{tuned()}id = "tile"\n{tile}', target.manifest)
        with (
            flagreg.activate(path, simulate=target.simulated, strict=True),
            triton_launch.watching(lambda launch: seen.append(launch.grid[0])),
        ):
            assert torch.equal(target.put(x)[0].neg().cpu(), -x)
    assert seen == [3, 20]


@pytest.fixture
def warmed(activate, tmp_path, monkeypatch):
    """A folder with one choice and one kernel, as `flagreg warm` leaves it."""
    with activate() as activation:
        stack = warm_cache.stack(activation._installation.accelerator)
    (binary := tmp_path / "cache" / "kernels" / "KEY" / "k.cubin").parent.mkdir(parents=True)
    binary.write_bytes(b"code")
    config = {"BLOCK": 64, "num_warps": 4, "num_stages": 3}
    choice = {"kernel": "scale", "dtype": "float32", "sizes": [10], "config": config}
    index = Index(stack=stack, choices=[choice], entries={"KEY": {"k.cubin": files.digest(binary)}})
    (tmp_path / "cache" / "index.json").write_text(index.model_dump_json())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("FLAGREG_CACHE", str((tmp_path / "cache").rename(tmp_path / "moved")))
    return tmp_path / "moved"


def lookup():
    from triton.runtime.cache import FileCacheManager

    return FileCacheManager("KEY").get_group("k.json"), FileCacheManager("KEY").get_file("k.cubin")


def test_a_folder_serves_its_kernels_and_choices_wherever_it_is(activate, warmed, blocks):
    path = str(warmed / "kernels" / "KEY" / "k.cubin")
    with activate():
        assert (lookup(), blocks(10)) == (({"k.cubin": path}, path), [64])
    with activate(tuned(("float32", 10, 32), ("float32", 500, 128))):
        assert (blocks(10), blocks(400)) == ([64], [128])
    assert lookup() == (None, None)


@pytest.mark.parametrize("harm", [os.unlink, lambda path: path.write_bytes(b"cod")])
def test_a_damaged_kernel_is_ignored_with_one_warning(activate, warmed, harm):
    harm(warmed / "kernels" / "KEY" / "k.cubin")
    activate()
    with pytest.warns(FlagregWarning, match="is damaged") as warned:
        assert lookup() == (None, None)
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace('"triton":"', '"triton":"0'), "its triton is 0"),
        (lambda text: text[:40], "it is not JSON"),
        (lambda text: text.replace('"format":1', '"format":2'), "its format 2 is newer"),
    ],
)
def test_a_stale_or_unreadable_folder_is_ignored_with_a_warning(activate, warmed, change, cause):
    (warmed / "index.json").write_text(change((warmed / "index.json").read_text()))
    with pytest.warns(FlagregWarning, match=f"is ignored, since .*{cause}"):
        assert activate().active
    assert lookup() == (None, None)


def test_a_long_wait_is_shown_on_a_terminal_and_then_erased(monkeypatch, capsys):
    with progress.shown("compiling", waited=9):
        pass
    assert not capsys.readouterr().err
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stream, open(screen, "rb", buffering=0) as shown:  # noqa: PTH123
        monkeypatch.setattr(sys, "stderr", stream)
        for waited in (0, 9):
            with progress.shown(f"after {waited}", waited):
                pass
        print(file=stream, flush=True)
        assert shown.readline() == b"\r\x1b[Kflagreg: after 9, 9 s\r\x1b[K\r\n"


PROGRAM = """
import torch
x = torch.ones(4, 8).to(torch.accelerator.current_accelerator())
print(x.amax(1).sum().item(), (x @ x.t())[0, 0].item())
"""


@pytest.mark.long
def test_warm_tunes_a_programs_kernels_and_spares_other_files(bare, tmp_path):
    (folder := tmp_path / "cache").mkdir()
    (folder / "index.json").write_text("mine")
    options = ("warm", bare, "--simulate", "--workers=2", "-o", folder)
    warm = (*options, "--", sys.executable, "-c", PROGRAM)
    refused = command(*warm, cwd=tmp_path)
    assert (refused.returncode, (folder / "index.json").read_text()) == (2, "mine")
    assert command(*options, cwd=tmp_path).returncode == 2

    (folder / "index.json").rename(folder / "notes.txt")
    done = command(*warm, cwd=tmp_path)
    assert (done.returncode, (folder / "notes.txt").exists()) == (0, True), done.stderr
    choices = json.loads((folder / "index.json").read_text())["choices"]
    assert any("amax" in each["kernel"] and each["sizes"] == [4, 8] for each in choices)


@pytest.mark.hardware
def test_after_warming_nothing_is_compiled(tmp_path):
    from targets import gpu

    program = PROGRAM.replace(", (x @ x.t())[0, 0].item()", "")
    done = command(
        "warm", gpu()[0], "--workers=3", "--", sys.executable, "-c", program, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    image = shutil.move(tmp_path / "flagreg-cache", tmp_path / "image")
    absent = str(tmp_path / "absent")
    env = {"FLAGREG_CACHE": str(image), "CXX": absent, "CC": absent}
    env |= dict.fromkeys(("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR"), str(tmp_path / "empty"))
    done = python(f"import flagreg; flagreg.activate({gpu()[0]!r}, strict=True){program}", env=env)
    assert (done.stdout, "flagreg" in done.stderr) == ("4.0\n", False), done.stderr
    assert not [path for path in (tmp_path / "empty").rglob("*") if path.is_file()]
