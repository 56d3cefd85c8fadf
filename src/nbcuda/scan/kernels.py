"""The Triton bound-check kernels.

Each program reduces its share of a tensor to one row of `out`: the least key, the greatest key,
the number of offenders and the first one's row-major index. The host combines the rows, so there
are no atomics, nothing to initialise, and no state that threads or streams could share.

The loops use `while`, because Triton's interpreter can't always run `range` over an argument.
"""

# Triton reads the annotations as its own types, and needs none on the other parameters.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from nbcuda.scan import keys as _keys

KEY_MIN = tl.constexpr(_keys.KEY_MIN)
KEY_MAX = tl.constexpr(_keys.KEY_MAX)
NEVER = tl.constexpr(2**31 - 1)

# Left alone, Triton compiles anew for an integer that is 1, a multiple of 16, or wider.
_SCALARS = ["numel", "step", "low", "high", "ignore", "ignoring"]
_LAYOUT = ["size0", "size1", "size2", "stride0", "stride1", "stride2", "stride3"]


@triton.jit
def _float_keys(bits, MAGNITUDE: tl.constexpr, INFINITY: tl.constexpr):
    magnitude = bits & MAGNITUDE
    keys = tl.where(bits < 0, -magnitude, magnitude)
    return tl.where(magnitude > INFINITY, INFINITY + 1, keys).to(tl.int64)


@triton.jit
def _to_keys(values):
    """The same numbering as `nbcuda.scan.keys`."""
    if values.dtype == tl.float16:
        keys = _float_keys(values.to(tl.int16, bitcast=True), 0x7FFF, 0x7C00)
    elif values.dtype == tl.bfloat16:
        keys = _float_keys(values.to(tl.int16, bitcast=True), 0x7FFF, 0x7F80)
    elif values.dtype == tl.float32:
        keys = _float_keys(values.to(tl.int32, bitcast=True), 0x7FFF_FFFF, 0x7F80_0000)
    elif values.dtype == tl.float64:
        keys = _float_keys(values.to(tl.int64, bitcast=True), KEY_MAX, 0x7FF0_0000_0000_0000)
    elif values.dtype == tl.uint64:
        keys = values.to(tl.int64, bitcast=True) ^ KEY_MIN
    else:
        keys = values.to(tl.int64)
    return keys


@triton.jit
def _begin(BLOCK: tl.constexpr):
    # A lane counts in turns of the loop rather than in elements, so 32 bits are plenty.
    return (
        tl.full([BLOCK], KEY_MAX, tl.int64),
        tl.full([BLOCK], KEY_MIN, tl.int64),
        tl.full([BLOCK], 0, tl.int32),
        tl.full([BLOCK], NEVER, tl.int32),
    )


@triton.jit
def _fold(least, most, count, first, values, present, turn, low, high, ignore, ignoring):
    keys = _to_keys(values)
    counted = present & ((keys != ignore) | (ignoring == 0))
    offending = counted & ((keys < low) | (keys > high))
    return (
        tl.where(counted & (keys < least), keys, least),
        tl.where(counted & (keys > most), keys, most),
        count + offending.to(tl.int32),
        tl.where(offending & (first == NEVER), turn, first),
    )


@triton.jit
def _finish(out, least, most, count, first, step, BLOCK: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    index = first.to(tl.int64) * step + program * BLOCK + tl.arange(0, BLOCK)
    row = out + 4 * program
    tl.store(row, tl.min(least))
    tl.store(row + 1, tl.max(most))
    tl.store(row + 2, tl.sum(count.to(tl.int64)))
    tl.store(row + 3, tl.min(tl.where(first == NEVER, KEY_MAX, index)))


@triton.jit(do_not_specialize=_SCALARS)
def scan_contiguous(
    source,
    out,
    numel: tl.int64,
    step: tl.int64,
    low: tl.int64,
    high: tl.int64,
    ignore: tl.int64,
    ignoring: tl.int32,
    BLOCK: tl.constexpr,
):
    """Scan adjacent elements. A program's blocks are `step` elements apart."""
    least, most, count, first = _begin(BLOCK)
    lanes = tl.arange(0, BLOCK)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    # Written as a product, so that the compiler sees that every block is aligned.
    step = step.to(tl.int64) // BLOCK * BLOCK
    turn = 0
    # Whole blocks are loaded without a mask, which would rule out vector loads.
    while start + BLOCK <= numel:
        values = tl.load(source + start + lanes)
        least, most, count, first = _fold(
            least, most, count, first, values, lanes >= 0, turn, low, high, ignore, ignoring
        )
        start += step
        turn += 1
    present = start + lanes < numel
    values = tl.load(source + start + lanes, mask=present)
    least, most, count, first = _fold(
        least, most, count, first, values, present, turn, low, high, ignore, ignoring
    )
    _finish(out, least, most, count, first, step, BLOCK)


@triton.jit(do_not_specialize=_SCALARS + _LAYOUT, do_not_specialize_on_alignment=["source"])
def scan_strided(
    source,
    out,
    numel: tl.int64,
    step: tl.int64,
    low: tl.int64,
    high: tl.int64,
    ignore: tl.int64,
    ignoring: tl.int32,
    size0: tl.int64,
    size1: tl.int64,
    size2: tl.int64,
    stride0: tl.int64,
    stride1: tl.int64,
    stride2: tl.int64,
    stride3: tl.int64,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Scan up to four dimensions with any strides, numbered from the innermost."""
    least, most, count, first = _begin(BLOCK)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    turn = 0
    while start < numel:
        index = start + tl.arange(0, BLOCK)
        present = index < numel
        offset = index * stride0
        # Each outer coordinate's step replaces a full run of the dimension inside it.
        if RANK > 1:
            index = index // size0
            offset += index * (stride1 - size0.to(tl.int64) * stride0)
        if RANK > 2:
            index = index // size1
            offset += index * (stride2 - size1.to(tl.int64) * stride1)
        if RANK > 3:
            index = index // size2
            offset += index * (stride3 - size2.to(tl.int64) * stride2)
        values = tl.load(source + offset, mask=present)
        least, most, count, first = _fold(
            least, most, count, first, values, present, turn, low, high, ignore, ignoring
        )
        start += step
        turn += 1
    _finish(out, least, most, count, first, step, BLOCK)
