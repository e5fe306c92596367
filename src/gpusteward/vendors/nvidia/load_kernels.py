"""The burn-in's kernels, as PTX that the driver compiles for whatever GPU it finds."""

THREADS = 256  # in each block
WORD_BYTES = 8  # each thread of a pattern kernel has one word

# Sets %expected to (hash(seed + index) & keep) ^ flip, and %address to the place of that word.
_PATTERN_WORD = """
    .reg .b32 %block, %size, %thread;
    .reg .b64 %index, %offset, %address, %expected, %other;
    mov.u32 %block, %ctaid.x;
    mov.u32 %size, %ntid.x;
    mov.u32 %thread, %tid.x;
    mul.wide.u32 %index, %block, %size;
    cvt.u64.u32 %other, %thread;
    add.u64 %index, %index, %other;
    mul.lo.u64 %offset, %index, 8;
    ld.param.u64 %address, [words];
    cvta.to.global.u64 %address, %address;
    add.u64 %address, %address, %offset;
    ld.param.u64 %other, [seed];
    add.u64 %expected, %index, %other;
    mul.lo.u64 %expected, %expected, 0x9E3779B97F4A7C15;
    shr.u64 %other, %expected, 32;
    xor.b64 %expected, %expected, %other;
    ld.param.u64 %other, [keep];
    and.b64 %expected, %expected, %other;
    ld.param.u64 %other, [flip];
    xor.b64 %expected, %expected, %other;
"""
_PATTERN_PARAMETERS = ".param .u64 words, .param .u64 seed, .param .u64 keep, .param .u64 flip"

PATTERNS = f"""
.version 4.0
.target sm_35
.address_size 64

.visible .entry fill({_PATTERN_PARAMETERS})
{{
    {_PATTERN_WORD}
    st.global.u64 [%address], %expected;
    ret;
}}

.visible .entry count_wrong({_PATTERN_PARAMETERS}, .param .u64 counter)
{{
    {_PATTERN_WORD}
    .reg .pred %right;
    ld.global.u64 %other, [%address];
    setp.eq.u64 %right, %other, %expected;
    @%right ret;
    ld.param.u64 %address, [counter];
    cvta.to.global.u64 %address, %address;
    red.global.add.u64 [%address], 1;
    ret;
}}
""".encode()

# One round on the tensor cores. Each 32 bits are two half-precision numbers from 1 to 2 in size.
_TENSOR_ROUND = """
    .reg .b32 %a<2>, %b, %d<4>;
    and.b32 %a0, %state, 0x83FF83FF;
    or.b32 %a0, %a0, 0x3C003C00;
    and.b32 %a1, %x, 0x83FF83FF;
    or.b32 %a1, %a1, 0x3C003C00;
    and.b32 %b, %z, 0x83FF83FF;
    or.b32 %b, %b, 0x3C003C00;
    mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32
        {%d0, %d1, %d2, %d3}, {%a0, %a1}, {%b}, {%x, %y, %y, %x};
    mad.lo.u32 %d0, %d0, 3, %d1;
    mad.lo.u32 %d2, %d2, 3, %d3;
    mad.lo.u32 %d0, %d0, 9, %d2;
    add.u32 %state, %state, %d0;
"""
_TENSOR_CORES_FROM = (7, 5)  # Volta's have another instruction, which is not used


def computation(capability: tuple[int, int]) -> bytes:
    """Return the kernel `compute`, with as many kinds of arithmetic as a GPU has.

    Every block computes the same. Each result feeds the next round, so one wrong bit changes the
    block's checksum. A block leaves the id of its SM and its checksum at its index in `results`.
    """
    has_tensor_cores = capability >= _TENSOR_CORES_FROM
    return f"""
.version {"6.5" if has_tensor_cores else "4.0"}
.target sm_{"75" if has_tensor_cores else "35"}
.address_size 64

.visible .entry compute(.param .u64 results, .param .u32 seed, .param .u32 rounds)
{{
    .reg .b32 %state, %left, %x, %y, %z;
    .reg .b64 %wide, %high, %place;
    .reg .pred %more;
    mov.u32 %x, %tid.x;
    ld.param.u32 %state, [seed];
    mad.lo.u32 %state, %x, 0x9E3779B9, %state;
    ld.param.u32 %left, [rounds];
round:
    mad.lo.u32 %state, %state, 1664525, 1013904223;
    shr.u32 %x, %state, 15;
    xor.b32 %state, %state, %x;

    // Two numbers from 1 to 2, so that nothing overflows or is lost in rounding.
    shr.u32 %x, %state, 9;
    or.b32 %x, %x, 0x3F800000;
    and.b32 %y, %state, 0x007FFFFF;
    or.b32 %y, %y, 0x3F800000;
    fma.rn.f32 %z, %x, %y, %x;
    add.u32 %state, %state, %z;

    mul.wide.u32 %wide, %state, %z;
    shr.u64 %wide, %wide, 12;
    or.b64 %wide, %wide, 0x3FF0000000000000;
    fma.rn.f64 %wide, %wide, %wide, %wide;
    shr.u64 %high, %wide, 32;
    xor.b64 %wide, %wide, %high;
    cvt.u32.u64 %z, %wide;
    add.u32 %state, %state, %z;
    {_TENSOR_ROUND if has_tensor_cores else ""}
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra round;

    mov.u32 %x, %ctaid.x;
    mul.wide.u32 %wide, %x, 8;
    ld.param.u64 %place, [results];
    cvta.to.global.u64 %place, %place;
    add.u64 %place, %place, %wide;
    mov.u32 %x, %smid;
    st.global.u32 [%place], %x;
    red.global.add.u32 [%place+4], %state;
    ret;
}}
""".encode()
