"""float8 and int8, on a chip that has neither in its matrix unit."""

import pytest
import torch
import torch.nn.functional as F

EXACT = {"rtol": 0, "atol": 0}
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_casts_are_exact_at_every_code_and_between_them(agree, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    agree(
        lambda x: (x.view(dtype).float(), x.view(dtype).half().signbit()[129:252]), codes, **EXACT
    )
    values = codes.view(dtype).float().nan_to_num(0, 0, 0).sort().values
    ties = (values[1:] + values[:-1]) / 2
    beyond = values[-1] * torch.tensor([1.03, 1.04, 1.07, 1.08, 1e30, -9, torch.inf, torch.nan])
    x = torch.cat([values, ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), beyond])
    agree(lambda x: x.to(dtype).view(torch.uint8), x, **EXACT)
    agree(lambda x: x.to(dtype).to(torch.float8_e5m2).repeat(2).float(), x.bfloat16(), **EXACT)
    agree(lambda x: torch.full_like(x, 0.3, dtype=dtype).float(), x, **EXACT)


def test_a_product_of_bytes_is_exact_beyond_float32(agree):
    left, right = torch.randint(100, 128, (3, 1500)), torch.randint(-128, -99, (1500, 5))
    agree(torch._int_mm, left.to(torch.int8), right.to(torch.int8), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_weight_in_int8(agree, dtype):
    weight = torch.randint(-128, 128, (8, 32), dtype=torch.int8)
    x, scales = torch.randn(3, 32, dtype=dtype), torch.rand(8, dtype=dtype) / 99
    agree(torch._weight_int8pack_mm, x, weight, scales)


def test_scaled_products(agree):
    left, right = torch.randn(3, 32).to(FLOAT8[0]), torch.randn(16, 32).to(FLOAT8[1]).T
    whole, by_row = (torch.rand(()), torch.rand(1)), (torch.rand(3, 1), torch.rand(1, 16))
    for dtype in (torch.float32, torch.bfloat16):
        for scales in (whole, by_row):
            product = lambda *given, dtype=dtype: torch._scaled_mm(*given, out_dtype=dtype)  # noqa: E731
            agree(product, left, right, *scales, torch.randn(16, dtype=dtype))
    agree(lambda *x: torch._scaled_mm(*x).float(), left, right, *whole, rtol=0.13, atol=0.01)
    rows = F.ScalingType.RowWise
    agree(lambda x, y, a, b: F.scaled_mm(x, y, a, rows, b, rows), left, right, *by_row)
