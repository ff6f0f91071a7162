"""Plants faulty kernels wherever FlagGems is imported. `PLANTED` is a folder for their notes."""

import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path

FOLDER = Path(os.environ.get("PLANTED", ""))


def wrong_when_strided(kernel):
    return lambda x: kernel(x) if x.is_contiguous() else kernel(x) + (x == x)


def is_a_little_off(kernel):
    return lambda x: kernel(x) * 1.01


def always_raises(kernel):
    return lambda x: 1 / 0


def wrong_at_four(kernel):
    return lambda x: kernel(x) + (x == 4)


def wrong_at_width_37(kernel):
    return lambda x: kernel(x) + 1 if x.shape[-1:] == (37,) else kernel(x)


def overruns_its_scratch(kernel):
    def planted(x):
        scratch = x.new_empty(4)
        if scratch.untyped_storage().nbytes() > scratch.nbytes:  # or this would harm the heap
            scratch.as_strided([5], [1]).fill_(0)
        return kernel(x)

    return planted


def not_simulated_in_float16(kernel):
    def planted(x):
        if str(x.dtype) == "torch.float16":
            raise sys.modules["flagreg.errors"].NotSimulated("a planted limit")
        return kernel(x)

    return planted


def dawdles(kernel):
    """Reading a value keeps `fast-launch` from skipping the wait."""
    return lambda x: (time.sleep(0.05), x.tolist(), kernel(x))[-1]


def aborts_when_empty(kernel):
    return lambda x: kernel(x) if x.numel() else os.abort()


def hangs_in_int32(kernel):
    def planted(x):
        if str(x.dtype) == "torch.int32":
            time.sleep(60)
        return kernel(x)

    return planted


def aborts_once(kernel):
    def planted(x):
        if not (FOLDER / "aborted").exists():
            (FOLDER / "aborted").touch()
            os.abort()
        return kernel(x)

    return planted


def faults_later(kernel):
    """As a GPU does: the call returns, and every synchronisation from then on raises."""

    def fault(*args):
        raise RuntimeError("an illegal memory access was encountered")

    def planted(x):
        if not x.ndim:
            sys.modules["torch"].flagos.synchronize = fault
        return kernel(x)

    return planted


def calls_neg(kernel):
    """Right in itself, and wrong through the planted `neg`."""
    return lambda x: kernel(x.neg().neg()) if str(x.dtype) == "torch.float32" else kernel(x)


def waits_to_be_interrupted(kernel):
    def planted(x):
        if not (FOLDER / "waiting").exists():
            (FOLDER / "waiting").write_text(str(os.getpid()))
            time.sleep(60)
        return kernel(x)

    return planted


def counted(kernel):
    def planted(x):
        with (FOLDER / "calls").open("a") as file:
            file.write(".")
        return kernel(x)

    return planted


def adds_a_hair(kernel):
    """Within any tolerance, so that only a program's own verdict can show it."""
    return lambda x: sys.modules["torch"].nextafter(kernel(x).cpu(), x.cpu() + 99).to(x.device)


def shares_a_tuned_kernel(kernel):
    """For `neg` and `neg_`. Only the second is wrong when a tuner launches it twice."""

    def planted(x):
        if str(x.dtype) != "torch.float32" or not x.is_contiguous() or not x.numel():
            return kernel(x)
        from tuned_negation import negate

        in_place, out = kernel.__name__.endswith("_"), x.new_empty(x.shape)
        negate[lambda meta: (-(-x.numel() // meta["BLOCK"]),)](x, out, x.numel(), in_place)
        return x if in_place else out

    return planted


def goes_unchecked(kernel):
    """Takes away the check in front of the kernel, as if flagreg did not know the op."""
    from flagreg.dispatch.checks import allowed

    del allowed.FAMILIES[kernel.__name__.rstrip("_")]
    return kernel


def is_wrapped(kernel):
    return lambda *args, **kwargs: kernel(*args, **kwargs)


def _plant(flag_gems):
    plants = dict(plant.split("=") for plant in os.environ["PLANTS"].split())

    def row(name, function, *rest):
        key = name if "." in name else f"{name}.default"
        return name, globals()[plants[key]](function) if key in plants else function, *rest

    flag_gems._FULL_CONFIG = tuple(row(*stock) for stock in flag_gems._FULL_CONFIG)


class _AfterFlagGems:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "flag_gems":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _plant(module))
        return spec


if os.environ.get("PLANTS"):
    sys.meta_path.insert(0, _AfterFlagGems)
