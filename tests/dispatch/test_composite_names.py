"""The ops that `check` lists for a composite are those that its calls reach on a device."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import exclude

from flagreg import FlagregWarning
from flagreg.aten.names import family

CALLS = {
    "softmax": lambda x: x.softmax(0),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "matmul": lambda x: x @ x,
    "scaled_dot_product_attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}


@pytest.mark.filterwarnings("ignore:.* fell back")
@pytest.mark.parametrize("name", CALLS)
def test_the_pasted_list_takes_those_ops_off_flaggems(activate, name):
    x = torch.randn(4, 4).to("flagos")

    def on_flaggems(activation):
        with activation:
            CALLS[name](x)
            stats = activation.stats().items()
            return [key for key, calls in stats if calls["kernel"] or calls.get("fallback")]

    with pytest.warns(FlagregWarning, match=f"`{name}` does not take") as caught:
        activation = activate(exclude(name))
    before = on_flaggems(activation)
    (warning,) = (str(each.message) for each in caught if each.category is FlagregWarning)
    parts = re.findall(r'"([\w.]+)"', warning.partition("help:")[2])
    assert before
    assert set(map(family, before)) <= set(parts)
    assert set(before).isdisjoint(on_flaggems(activate(exclude(*parts))))
