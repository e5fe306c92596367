"""The simulator's PTX compiler computes what a GPU would, and rejects what it cannot."""

import pytest

from gpusteward_lab.hardware.abi import ptx
from gpusteward_lab.hardware.abi.device_memory import DeviceMemory, IllegalAddressError

KERNEL = """
.version 7.0
.target sm_75
.address_size 64
.visible .entry test(.param .u64 out) {
    .reg .pred %p; .reg .b32 %r<3>; .reg .b64 %out, %wide; .reg .f32 %f;
    ld.param.u64 %out, [out];  // a comment; with a semicolon
    BODY
    st.global.u32 [%out], %r0;
}
"""


def result_of(body):
    memory = DeviceMemory(capacity=4)
    address = memory.allocate(4)
    ptx.run(ptx.parse(KERNEL.replace("BODY", body)).kernels["test"], [address], memory, 2, 3)
    return memory.load(address, 4)


CASES = {
    "threads know their place": (
        "mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x;"
        "mad.lo.u32 %r0, %r0, %r1, %r2;",
        5,
    ),
    "integers wrap": ("mov.u32 %r0, 0xFFFFFFFF; add.u32 %r0, %r0, 3;", 2),
    "signed comparison": ("mov.s32 %r1, -1; setp.lt.s32 %p, %r1, 0; @%p mov.u32 %r0, 1;", 1),
    "unsigned comparison": ("mov.s32 %r1, -1; setp.lt.u32 %p, %r1, 0; @!%p mov.u32 %r0, 1;", 1),
    "a loop": ("$again: add.u32 %r0, %r0, 2; setp.lt.u32 %p, %r0, 7; @%p bra $again;", 8),
    "floats": (
        "add.f32 %f, 0f3F800000, 0f3F000000; st.global.f32 [%out], %f; ld.global.u32 %r0, [%out];",
        0x3FC00000,
    ),
}


@pytest.mark.parametrize(("body", "expected"), CASES.values(), ids=list(CASES))
def test_computes(body, expected):
    assert result_of(body) == expected


@pytest.mark.parametrize(
    "body",
    [
        "div.u32 %r0, %r0, 2;",
        "add.u32 %r3, %r0, 1;",
        "add.u64 %wide, %r0, 1;",
        "add.u32 %r0, %r0;",
        "add.u32 %r0, %tid.x, 1;",
        "ld.param.u32 %r0, [out];",
        "bra nowhere;",
        "mov.u32 %r0, 1",
    ],
)
def test_rejects(body):
    with pytest.raises(ptx.PtxError):
        result_of(body)


def test_an_overrun_is_an_illegal_address():
    with pytest.raises(IllegalAddressError):
        result_of("st.global.u32 [%out+4], %r0;")


def test_the_watchdog_ends_an_endless_kernel():
    with pytest.raises(TimeoutError):
        result_of("$again: " + "mov.u32 %r0, 1;" * 50 + "bra $again;")
