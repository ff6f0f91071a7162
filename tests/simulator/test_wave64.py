"""The gfx950 emulator, on programs whose results are known. Attention's tests run it at length."""

import numpy as np
import pytest

from flagreg.errors import NotSimulated
from flagreg.sim import wave64
from flagreg.sim.faults import DeviceFault

LANE = np.arange(64, dtype=np.int64)
# The buffer's address is in s[4:5], its descriptor in s[4:7], and each lane's offset in v2.
FRAME = """
    s_load_dwordx2 s[4:5], s[0:1], 0x0
    s_movk_i32 s6, 0x100
    v_lshlrev_b32_e32 v2, 2, v0
    {}
    global_store_dword v2, v1, s[4:5]
    s_endpgm
    .amdhsa_kernel test
    .amdhsa_kernarg_size 8
    .amdhsa_user_sgpr_count 2
    .amdhsa_user_sgpr_dispatch_ptr 0
    .amdhsa_user_sgpr_queue_ptr 0
    .amdhsa_system_sgpr_workgroup_id_x 1
    .amdhsa_system_sgpr_workgroup_id_y 0
    .amdhsa_system_sgpr_workgroup_id_z 0
    - .offset: 0
      .size: 8
      .value_kind: global_buffer
"""


def run(body, schedule=wave64.SCHEDULES[0]):
    """What v1 holds after one wave has run `body`. The buffer starts at 100 plus the lane."""
    buffer = (LANE + 100).astype(np.int32)
    start, text = buffer.ctypes.data, FRAME.format(body.replace(" / ", "\n"))
    options = {"waves": 1, "lds_bytes": 256, "spans": [(start, start + 256)]}
    wave64.launch(text, (1, 1, 1), [start], schedules=[schedule], **options)
    return buffer


def bits(values):
    return np.asarray(values, np.float32).view(np.int32)


SCALAR = " / v_mov_b32_e32 v1, s8"
FLOAT = "v_cvt_f32_u32_e32 v4, v0 / "
PROGRAMS = {
    "s_add_u32 s8, -1, 1 / s_addc_u32 s8, 5, 0" + SCALAR: 6,
    "s_sub_u32 s8, 1, 2 / s_subb_u32 s8, 5, 0" + SCALAR: 4,
    "s_movk_i32 s8, 0xfffe / s_mulk_i32 s8, 0x3" + SCALAR: -6,
    "s_mul_hi_i32 s8, -2, 0x40000000" + SCALAR: -1,
    "s_mul_hi_u32 s8, -2, 0x40000000" + SCALAR: 2**30 - 1,
    "s_max_u32 s8, -1, 3 / s_max_i32 s8, s8, -7" + SCALAR: -1,
    "s_lshr_b32 s9, -8, 28 / s_ashr_i32 s8, -8, 1 / s_add_i32 s8, s8, s9" + SCALAR: 11,
    "s_bfe_i32 s8, 0xe0, 0x40004" + SCALAR: -2,
    "s_cmpk_gt_i32 s6, 0xffff / s_cselect_b32 s8, 1, 2" + SCALAR: 1,
    "s_orn2_b32 s8, 1, -5 / s_or_b32 s8, s8, 8" + SCALAR: 13,
    "v_bfe_u32 v1, v0, 2, 3": LANE >> 2 & 7,
    "v_alignbit_b32 v1, v0, -1, 28": LANE << 4 | 15,
    "v_alignbit_b32 v1, -1, v0, 32": LANE,
    "v_and_or_b32 v1, v0, 3, 8 / v_or3_b32 v1, v1, 16, 32": LANE & 3 | 56,
    "v_xad_u32 v1, v0, 1, 2 / v_lshl_add_u32 v1, v1, 1, 3": ((LANE ^ 1) + 2) * 2 + 3,
    "v_not_b32_e32 v1, v0 / v_max_i32_e32 v1, -9, v1": np.maximum(~LANE, -9),
    "v_bfrev_b32_e32 v1, 6": 0x60000000,
    "v_bitop3_b32 v1, v0, 5, 6 bitop3:0x6c": 5 ^ LANE & 6,
    "v_mov_b64_e32 v[4:5], -1 / v_lshl_add_u64 v[4:5], v[4:5], 2, 9 / v_or_b32 v1, v4, v5": 5,
    "v_mov_b64_e32 v[4:5], 1 / v_lshlrev_b64 v[4:5], 34, v[4:5] / v_mov_b32 v1, v5": 4,
    FLOAT + "v_fma_f32 v1, -|v4|, 2.0, 0.5": bits(0.5 - 2 * LANE),
    FLOAT + "v_mov_b32 v5, 1.0 / v_pk_add_f32 v[4:5], v[4:5], v[4:5] op_sel_hi:[1,0] neg_hi:[0,1]"
    " / v_mov_b32 v1, v5": bits(1 - LANE),
    "v_mov_b32 v1, v0 / v_add_u32 v3, 64, v0 / v_permlane16_swap_b32 v1, v3": np.where(
        LANE & 16, LANE + 48, LANE
    ),
    "v_mov_b32 v1, 0 / v_cmp_gt_u32_e32 vcc, 3, v0 / s_and_saveexec_b64 s[8:9], vcc"
    " / v_mov_b32 v1, 7 / s_or_b64 exec, exec, s[8:9]": np.where(LANE < 3, 7, 0),
    "ds_write_b32 v2, v0 / v_xor_b32 v3, 4, v2 / ds_read_b32 v1, v3": LANE ^ 1,
    "global_load_dword v1, v2, s[4:5]": LANE + 100,
    "buffer_load_dword v1, v2, s[4:7], 0 offen offset:8": np.where(LANE < 62, LANE + 102, 0),
    "v_mov_b32 v1, v1": 0x7FFF7FFF,
}


@pytest.mark.parametrize("body", PROGRAMS)
def test_instructions(body):
    np.testing.assert_array_equal(run(body), PROGRAMS[body])


def test_a_copy_to_lds_may_land_as_late_as_its_wait():
    copy = "s_mov_b32 m0, 0 / buffer_load_dword v2, s[4:7], 0 offen lds / {} / ds_read_b32 v1, v2"
    for schedule in wave64.SCHEDULES:
        assert run(copy.format("s_waitcnt vmcnt(0)"), schedule)[1] == 101
        assert (run(copy.format("s_waitcnt vmcnt(1)"), schedule)[1] == 101) != schedule.late_copies


@pytest.mark.parametrize(
    "body", ["v_sin_f32 v1, v0", "v_add_f32 v1, v0, v0 clamp", "v_mov_b32_dpp v1, v0 row_shr:1"]
)
def test_what_it_does_not_know_is_refused(body):
    with pytest.raises(NotSimulated, match=body):
        run(body)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("global_load_dword v1, v2, s[4:5] offset:4", "outside the operands"),
        ("ds_read_b32 v1, v2 offset:4", "past the 256 bytes of LDS"),
    ],
)
def test_a_stray_access_is_a_fault(body, fault):
    with pytest.raises(DeviceFault, match=fault):
        run(body)
