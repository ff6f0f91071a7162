"""Vector arithmetic, moves between lanes, and MFMA."""

import operator
from collections.abc import Callable

import numpy as np

from flagreg.sim.wave64.assembly import Instruction, Operand
from flagreg.sim.wave64.isa import implements
from flagreg.sim.wave64.scalar import COMPARISONS
from flagreg.sim.wave64.wave import WORD, Array, Wave, lanes_of, mask_of

_DTYPES = {"i": np.int32, "u": np.uint32, "f": np.float32}


def _fma(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(a.astype(np.float64) * b + c, np.float32)


def _halves(values: Array, dtype: str) -> Array:
    """Rounds to 16 bits, in the low half of a word."""
    if dtype == "f16":
        return values.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), np.uint32(0x7FC0), bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def _widened(halves: Array, dtype: str) -> Array:
    if dtype == "f16":
        return halves.view(np.float16).astype(np.float32)
    return (halves.astype(np.uint32) << 16).view(np.float32)


def _reversed_bits(words: Array) -> Array:
    return np.packbits(np.unpackbits(words.byteswap().view(np.uint8)), bitorder="little")


# By the dtype that their sources are read as.
_LANEWISE: dict[str, dict[str, Callable[..., Array]]] = {
    "u": {
        "mov_b32": np.copy,
        "accvgpr_mov_b32": np.copy,
        "accvgpr_read_b32": np.copy,
        "accvgpr_write_b32": np.copy,
        "not_b32": operator.invert,
        "and_b32": operator.and_,
        "or_b32": operator.or_,
        "xor_b32": operator.xor,
        "or3_b32": lambda a, b, c: a | b | c,
        "and_or_b32": lambda a, b, c: a & b | c,
        "bfrev_b32": _reversed_bits,
        "bfe_u32": lambda a, start, width: a >> (start & 31) & (1 << (width & 31)) - 1,
        "lshlrev_b32": lambda shift, a: a << (shift & 31),
        "lshrrev_b32": lambda shift, a: a >> (shift & 31),
        "alignbit_b32": lambda a, b, shift: a << 1 << 31 - (shift & 31) | b >> (shift & 31),
        "lshl_or_b32": lambda a, shift, b: a << (shift & 31) | b,
        "lshl_add_u32": lambda a, shift, b: (a << (shift & 31)) + b,
        "add_lshl_u32": lambda a, b, shift: a + b << (shift & 31),
        "add_u32": operator.add,
        "add3_u32": lambda a, b, c: a + b + c,
        "xad_u32": lambda a, b, c: (a ^ b) + c,
        "sub_u32": operator.sub,
        "subrev_u32": lambda a, b: b - a,
        "mul_lo_u32": operator.mul,
        "cvt_f32_u32": lambda a: a.astype(np.float32),
    },
    "i": {
        "ashrrev_i32": lambda shift, a: a >> (shift & 31),
        "min_i32": np.minimum,
        "max_i32": np.maximum,
    },
    "f": {
        "add_f32": operator.add,
        "sub_f32": operator.sub,
        "mul_f32": operator.mul,
        "fma_f32": _fma,
        "max_f32": np.fmax,
        "max3_f32": lambda a, b, c: np.fmax(np.fmax(a, b), c),
        "exp_f32": np.exp2,
        "log_f32": np.log2,
        "ldexp_f32": lambda a, exponent: np.ldexp(a, exponent.view(np.int32)),
        "rcp_f32": np.reciprocal,
        "rcp_iflag_f32": np.reciprocal,
        # Division's last step has both operands, so the quotient is computed there.
        "div_fmas_f32": _fma,
        "div_fixup_f32": lambda _, divisor, dividend: dividend / divisor,
        "cvt_u32_f32": lambda a: np.nan_to_num(a.astype(float)).clip(0, WORD).astype(np.uint32),
        "cvt_pk_f16_f32": lambda a, b: _halves(a, "f16") | _halves(b, "f16") << 16,
        "cvt_pk_bf16_f32": lambda a, b: _halves(a, "bf16") | _halves(b, "bf16") << 16,
    },
}
_KINDS = {name: kind for kind, table in _LANEWISE.items() for name in table}


def _sources(wave: Wave, operands: tuple[Operand, ...], kind: str) -> list[Array]:
    return [wave.word(operand).view(_DTYPES[kind]) for operand in operands]


@implements(f"v_({'|'.join(_KINDS)})")
def _lanewise(wave: Wave, op: Instruction, name: str) -> None:
    kind = _KINDS[name]
    wave.set_vector(op.operands[0], _LANEWISE[kind][name](*_sources(wave, op.operands[1:], kind)))


@implements("v_fmac_f32")
def _accumulate(wave: Wave, op: Instruction) -> None:
    total, a, b = _sources(wave, op.operands, "f")
    wave.set_vector(op.operands[0], _fma(a, b, total))


@implements("v_div_scale_f32")
def _scale_for_division(wave: Wave, op: Instruction) -> None:
    wave.set_vector(op.operands[0], wave.word(op.operands[2]))
    wave.set_scalar(op.operands[1], 0)


@implements("v_pk_(add|mul|fma)_f32", "op_sel", "op_sel_hi", "neg_lo", "neg_hi")
def _packed(wave: Wave, op: Instruction, name: str) -> None:
    def half(select: str, default: int, negate: str) -> Array:
        words, signs = op.modifiers.get(select, [default] * 3), op.modifiers.get(negate, [0] * 3)
        sources = [
            wave.word(operand._replace(negated=bool(sign)), word).view(np.float32)
            for operand, word, sign in zip(op.operands[1:], words, signs, strict=False)
        ]
        return _LANEWISE["f"][f"{name}_f32"](*sources)

    halves = half("op_sel", 0, "neg_lo"), half("op_sel_hi", 1, "neg_hi")
    wave.set_vector(op.operands[0], np.stack(halves, axis=1))


@implements("v_bitop3_b32", "bitop3")
def _truth_table(wave: Wave, op: Instruction) -> None:
    a, b, c = _sources(wave, op.operands[1:], "u")
    result = np.zeros(64, np.uint32)
    for row in range(8):
        if op.modifiers["bitop3"] >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    wave.set_vector(op.operands[0], result)


@implements("v_cmp_(lt|le|gt|ge)_(f)32")
@implements(f"v_cmp_({'|'.join(COMPARISONS)})_([iu])32")
def _compare(wave: Wave, op: Instruction, name: str, kind: str) -> None:
    holds = COMPARISONS[name](*_sources(wave, op.operands[1:], kind))
    wave.set_scalar(op.operands[0], mask_of(holds & wave.active))


@implements("v_cndmask_b32")
def _select(wave: Wave, op: Instruction) -> None:
    target, no, yes, condition = op.operands
    chosen = lanes_of(wave.scalar(condition))
    wave.set_vector(target, np.where(chosen, wave.word(yes), wave.word(no)))


@implements("v_mov_b64")
def _move_wide(wave: Wave, op: Instruction) -> None:
    wave.set_vector(op.operands[0], wave.double_word(op.operands[1]))


@implements("v_lsh([lr])rev_b64")
def _shift_wide(wave: Wave, op: Instruction, direction: str) -> None:
    shift, value = wave.word(op.operands[1]) & 63, wave.double_word(op.operands[2])
    wave.set_vector(op.operands[0], value << shift if direction == "l" else value >> shift)


@implements("v_lshl_add_u64")
def _shift_and_add_wide(wave: Wave, op: Instruction) -> None:
    target, a, shift, b = op.operands
    wave.set_vector(target, (wave.double_word(a) << (wave.word(shift) & 7)) + wave.double_word(b))


@implements("v_mad_u64_u32")
def _multiply_and_add_wide(wave: Wave, op: Instruction) -> None:
    target, carry, a, b, c = op.operands
    product = wave.word(a).astype(np.uint64) * wave.word(b)
    total = product + wave.double_word(c)
    wave.set_vector(target, total)
    wave.set_scalar(carry, mask_of((total < product) & wave.active))


@implements("v_readfirstlane_b32")
def _first_lane(wave: Wave, op: Instruction) -> None:
    wave.set_scalar(op.operands[0], int(wave.word(op.operands[1])[wave.active.argmax()]))


@implements("v_permlane(16|32)_swap_b32")
def _swap_rows(wave: Wave, op: Instruction, lanes: str) -> None:
    """Swaps the odd rows of the first register with the even rows of the second."""
    a, b = (wave.word(operand).reshape(-1, 2, int(lanes)) for operand in op.operands)
    swapped = np.stack([a[:, 0], b[:, 0]], axis=1), np.stack([a[:, 1], b[:, 1]], axis=1)
    for operand, value in zip(op.operands, swapped, strict=True):
        wave.set_vector(operand, value)


@implements("v_mfma_f32_(32x32x16|16x16x32)_(b?f16)")
def _matrix_product(wave: Wave, op: Instruction, shape: str, dtype: str) -> None:
    """Runs an MFMA instruction.

    Lane `l` has row `l % size` of A, and that column of B and of the result.

    The groups of `size` lanes divide the depth between them, and take the result's rows in fours.
    """
    target, a, b, addend = op.operands
    size = int(shape[:2])
    groups = 64 // size

    def matrix(operand: Operand) -> Array:
        values = _widened(wave.by_lane(operand).view(np.uint16), dtype)
        return values.reshape(groups, size, -1).transpose(1, 0, 2).reshape(size, -1)

    product = np.einsum("mk,nk->mn", matrix(a), matrix(b))
    by_lane = product.reshape(-1, groups, 4, size).transpose(1, 3, 0, 2).reshape(64, -1)
    before = wave.by_lane(addend) if addend.kind == "vector" else wave.word(addend)[:, None]
    wave.set_vector(target, by_lane + before.view(np.float32))
