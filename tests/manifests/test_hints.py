"""A hint names what the user meant."""

import datetime

import pytest
from support import exclude

from flagreg import ManifestError
from flagreg.manifest.dtypes import DTYPES, suggest_dtype
from flagreg.manifest.loading import draft
from flagreg.rules.check import check

MEANT = {
    "float32": "float torch.float32 torch.float Float FloatTensor fp32 f32 flaot flaot32",
    "float64": "double np.float64 FP64",
    "float16": "half torch.half fp16 tl.float16",
    "bfloat16": "bf16 BFloat16",
    "int64": "long torch.LongTensor i64",
    "int32": "int",
    "int16": "short",
    "uint8": "Byte u8",
    "complex32": "chalf",
    "complex64": "cfloat ComplexFloat",
    "complex128": "cdouble",
    "float8_e4m3fn": "fp8_e4m3fn float8_e4m3",
}


@pytest.mark.parametrize("meant", MEANT)
def test_other_spellings_of_a_dtype(meant):
    found = {suggest_dtype(name, DTYPES) for name in MEANT[meant].split()}
    assert found == {f"did you mean `{meant}`?"}


@pytest.mark.parametrize("name", ["int4", "float128", "qint8", "fp8", "tf32x", "", "."])
def test_a_dtype_of_another_width_is_not_guessed(name):
    assert suggest_dtype(name, DTYPES).startswith("use one of")


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (exclude("abs", when='dtypes = ["float"]'), "`float32`? For every such dtype, write `floa"),
        (exclude("abs", more='instead = [{ cast = { float64 = "float" } }]'), "`float32`?"),
        (exclude("ones.default", when='args.dtype = "long"'), "`int64`?"),
        (exclude("argmax", when='args.dim = "None"'), 'absent = ["dim"]'),
        (exclude("argmax", when='args.keepdim = "True"'), "write true,"),
        (exclude("abs", when="rank = 1, contiguous = False"), "write `false`"),
        (exclude("abs", when="args.x = [\n  1,\n  True]"), "write `true`"),
        (exclude("abs", when="args.dim = None"), 'absent = ["NAME"]'),
        (exclude("abs", more="symptom = None"), "leave the key"),
        (exclude("abs", when="dtypes = [torch.half]"), "straight quotes"),
        (exclude("abs", more='evidence = { status = "reported", date = 2026 }'), "2026-03-31"),
        (exclude("abs", more='evidence = { status = "reported", date = 2026/3/1 }'), "2026-03-31"),
        (exclude("abs", more="evidence.date = 2026-02-30"), "a day that exists"),
    ],
)
def test_the_hint(overlay, body, said):
    with pytest.raises(ManifestError) as caught:
        check(overlay(body, extends="gfx950"))
    assert said in str(caught.value)


@pytest.mark.parametrize("number", [20240322, 2024032210, 1711101200])
def test_a_number_is_read_as_the_day_that_it_means(overlay, number):
    path = overlay(exclude("abs", more=f'evidence = {{ status = "reported", date = {number} }}'))
    assert draft(path).manifest().exclusions[-1].spec.evidence.date == datetime.date(2024, 3, 22)
