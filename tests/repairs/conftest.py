import pytest
import torch
from support import ROOT

import flagreg
from flagreg.compat import triton_hooks
from flagreg.sim import DEFECTS


@pytest.fixture
def repair(request, simulator, tmp_path):
    """Activates an overlay on the whole of gcu300, with its repairs, until the test ends."""
    opened = []

    def activate(body="", **options):
        if "plant" in request.fixturenames:  # no lock holds a planted kernel
            body += '\n[provider]\nunreviewed = "register"'
        (path := tmp_path / "overlay.toml").write_text(f'schema = 1\nextends = "gcu300"\n{body}')
        options = {"simulate": True, "record": True, "strict": True} | options
        opened.append(flagreg.activate(path, **options))
        return opened[-1]

    torch.manual_seed(0)
    yield activate
    for activation in reversed(opened):
        activation.close()


@pytest.fixture
def agree(repair):
    """Holds a function to the CPU, on gcu300 with every defect and no kernel of the host's."""
    act = repair('[provider]\nrepairs = "always"', defects=DEFECTS)

    def check(function, *tensors, gradients=False, **tolerance):
        def run(device):
            inputs = [x.to(device, copy=True) for x in tensors]
            if not gradients:
                return function(*inputs)
            leaves = [x.requires_grad_() for x in inputs if x.is_floating_point() or x.is_complex()]
            result = function(*inputs)
            weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
            return result, torch.autograd.grad(result, leaves, weights.to(result.dtype).to(device))

        found, right = run(act.device), run("cpu")
        named = lambda text: f"{function} of {[x.shape for x in tensors]}: {text}"  # noqa: E731
        options = {"check_device": False, "equal_nan": True, "msg": named}
        torch.testing.assert_close(found, right, **options, **tolerance)
        calls = act.usage()["calls"]
        assert not [call["op"] for call in calls if call["via"] in ("cpu", "native")], function

    return check


@pytest.fixture(scope="session")
def portable():
    """The package `vendor/portable`."""
    from flagreg.dispatch import vendored
    from flagreg.provenance.location import Located

    def load(module, name):
        return vendored.load(name, Located(ROOT / "vendor", f"portable{module}", name))

    return load


@pytest.fixture
def launched():
    """The arguments of each launch, with the kernel's name."""
    found = []

    def note(launch):
        found.append(launch.get()["arguments"] | {"name": launch.get()["name"]})

    with triton_hooks.before_each_launch(note):
        yield found
