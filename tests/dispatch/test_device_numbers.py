"""The stand-ins for kernels that put a number on the device give those kernels' results."""

import pytest
import torch

from flagreg.dispatch import device_numbers


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float16, torch.float64])
@pytest.mark.parametrize("number", [2, 0.1, 1])
def test_a_stand_in_promotes_as_a_number_does(dtype, number):
    x, affected = torch.arange(4).to(dtype), device_numbers.affected("CPU")
    functional = [op for op in affected if not op.key.endswith("_out")]
    assert len(functional) == 4
    for op in functional:
        args = (x, number) if op.arguments[0].is_tensor else (number, x)
        ours = device_numbers.previous(op, "CPU")(
            torch.DispatchKeySet(torch.DispatchKey.CPU), args, {}
        )
        torch.testing.assert_close(ours, op.overload(*args), atol=0, rtol=0)
