import pytest
import torch
from support import ROOT

import flagreg
from flagreg.compat import triton_hooks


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
