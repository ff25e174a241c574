"""ggml's types, whose blocks hold their own scales beside their codes. Each is one record here.

record.py says what a record means, and packing.py how it places a block's fields in its bytes.
"""

from qtool.types.ggml.packing import BlockPacking, Packed, Plane, Trits
from qtool.types.ggml.record import GgmlType as GgmlType
from qtool.types.ggml.record import Kind, Search, Spill, Sweep, Vectors

_INT8 = [*range(128), *range(-128, 0)]  # two's complement
_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_ODD = range(1, 32, 2)
# These are float4_e2m1fn's values, doubled. So their scales, of e8m0 or unsigned e4m3, are halved.
_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_E8M0 = [2.0 ** (code - 128) for code in range(256)]
_E4M3 = [m / 1024 for m in range(8)] + [m * 2.0**e for e in range(-10, 5) for m in range(8, 16)]
# Sixteen numbers of six bits in twelve bytes. The first four of each kind lie whole, and the spare
# bits above them hold the tops of the last four.
_SIX_BITS = (
    Plane("sub_scales", byte=4, bits=6, width=4, part=range(4)),
    Plane("sub_mins", byte=8, bits=6, width=4, part=range(4)),
    Plane("sub_scales", byte=4, bit=6, bits=2, width=4, shift=4, part=range(4, 8)),
    Plane("sub_mins", byte=8, bit=6, bits=2, width=4, shift=4, part=range(4, 8)),
    Plane("sub_scales", byte=12, bits=4, width=4, part=range(4, 8)),
    Plane("sub_mins", byte=12, bit=4, bits=4, width=4, part=range(4, 8)),
)

# fmt: off
# ---- Blocks of 32 ----
Q8_0 = GgmlType(
    "q8_0", 8, levels=_INT8, search=Search(Kind.BYTES),
    packing=BlockPacking(32, 34, Plane("codes", byte=2, bits=8, width=32), scale=0))
Q4_0 = GgmlType(
    "q4_0", 2, levels=range(-8, 8), search=Search(Kind.CENTRED, spread=1, by_row=True),
    packing=BlockPacking(32, 18, Plane("codes", byte=2, bits=4, width=16), scale=0))
Q4_1 = GgmlType(
    "q4_1", 3, levels=range(16), search=Search(Kind.WITH_MIN, spread=1, by_row=True),
    packing=BlockPacking(32, 20, Plane("codes", byte=4, bits=4, width=16), scale=0, min=2))
Q5_0 = GgmlType(
    "q5_0", 6, levels=range(-16, 16), search=Q4_0.search,
    packing=BlockPacking(
        32, 22,
        Packed("codes", byte=2, bits=1, each=8, shift=4),
        Plane("codes", byte=6, bits=4, width=16),
        scale=0))
Q5_1 = GgmlType(
    "q5_1", 7, levels=range(32), search=Q4_1.search,
    packing=BlockPacking(
        32, 24,
        Packed("codes", byte=4, bits=1, each=8, shift=4),
        Plane("codes", byte=8, bits=4, width=16),
        scale=0, min=2))
IQ4_NL = GgmlType(
    "iq4_nl", 20, levels=_UNEVEN, search=Search(Kind.UNEVEN, spread=2), packing=Q4_0.packing)
MXFP4 = GgmlType(
    "ggml_mxfp4", 39, levels=_FLOAT4, sub_levels=_E8M0, search=Search(Kind.POWER_OF_TWO),
    packing=BlockPacking(
        32, 17, Packed("sub_scales", byte=0, bits=8), Plane("codes", byte=1, bits=4, width=16)))

# ---- Blocks of 256, with a code for each value ----
Q2_K = GgmlType(
    "q2_k", 10, levels=range(4), sub_levels=range(16), fallback=Q4_0,
    search=Search(Kind.K_WITH_MIN, spread=1, sweep=Sweep(-0.5, 0.1, 16, absolute=True),
                  spill=Spill.INTO_MINS),
    packing=BlockPacking(
        256, 84,
        Plane("sub_scales", byte=0, bits=4, width=16),
        Plane("sub_mins", byte=0, bit=4, bits=4, width=16),
        Plane("codes", byte=16, bits=2, width=32),
        scale=80, min=82, sub_block=16))
Q3_K = GgmlType(
    "q3_k", 11, levels=range(-4, 4), sub_levels=range(-32, 32), fallback=Q4_0,
    search=Search(Kind.THREE_BITS, spread=2),
    packing=BlockPacking(
        256, 110,
        Plane("codes", byte=0, bits=1, width=32, shift=2),
        Plane("codes", byte=32, bits=2, width=32),
        Plane("sub_scales", byte=96, bits=4, width=8),
        Plane("sub_scales", byte=104, bits=2, width=4, shift=4),
        scale=108, sub_block=16))
Q4_K = GgmlType(
    "q4_k", 12, levels=range(16), sub_levels=range(64), fallback=Q5_0,
    search=Search(Kind.K_WITH_MIN, spread=2, sweep=Sweep(-1.0, 0.1, 21), spill=Spill.INTO_LATER),
    packing=BlockPacking(
        256, 144, *_SIX_BITS, Plane("codes", byte=16, bits=4, width=32), scale=0, min=2))
Q5_K = GgmlType(
    "q5_k", 13, levels=range(32), sub_levels=range(64), fallback=Q5_1,
    search=Search(Kind.K_WITH_MIN, spread=2, sweep=Sweep(-0.5, 0.1, 16)),
    packing=BlockPacking(
        256, 176,
        *_SIX_BITS,
        Plane("codes", byte=16, bits=1, width=32, shift=4),
        Plane("codes", byte=48, bits=4, width=32),
        scale=0, min=2))
Q6_K = GgmlType(
    "q6_k", 14, levels=range(-32, 32), sub_levels=_INT8, fallback=Q8_0,
    search=Search(Kind.SIX_BITS),
    packing=BlockPacking(
        256, 210,
        Plane("codes", byte=0, bits=4, width=64),
        Plane("codes", byte=128, bits=2, width=32, shift=4),
        Plane("sub_scales", byte=192, bits=8, width=16),
        scale=208, sub_block=16))
IQ4_XS = GgmlType(
    "iq4_xs", 23, levels=_UNEVEN, sub_levels=range(-32, 32), fallback=IQ4_NL, search=IQ4_NL.search,
    packing=BlockPacking(
        256, 136,
        Packed("sub_scales", byte=2, bits=2, each=4, shift=4),
        Packed("sub_scales", byte=4, bits=4, each=2),
        Plane("codes", byte=8, bits=4, width=16),
        scale=0))

# ---- The grid types. Their sweep is of the level that a sub-block's root mean square gets. ----
IQ2_XXS = GgmlType(
    "iq2_xxs", 16, levels=Vectors("iq2_xxs", (8, 25, 43)), sub_levels=[k / 8 for k in _ODD],
    fallback=IQ4_NL, search=Search(Kind.GRID, sweep=Sweep(12, 2, 12)),
    packing=BlockPacking(
        256, 66,
        Packed("codes", byte=2, bits=8, each=4, pitch=8),
        Packed("signs", byte=6, bits=7, each=4, pitch=8),
        Packed("sub_scales", byte=9, bit=4, bits=4, pitch=8),
        scale=0, together=8))
IQ2_XS = GgmlType(
    "iq2_xs", 17, levels=Vectors("iq2_xs", (8, 25, 43)), sub_levels=[k / 8 for k in _ODD],
    fallback=IQ4_NL, search=Search(Kind.GRID, sweep=Sweep(12, 2, 12)),
    packing=BlockPacking(
        256, 74,
        Packed("codes", byte=2, bits=9, pitch=2),
        Packed("signs", byte=3, bit=1, bits=7, pitch=2),
        Packed("sub_scales", byte=66, bits=4, each=2),
        scale=0, sub_block=16, together=8))
IQ2_S = GgmlType(
    "iq2_s", 22, levels=Vectors("iq2_s", (8, 25, 43)), sub_levels=[k / 8 for k in _ODD],
    fallback=IQ4_NL, search=Search(Kind.GRID, sweep=Sweep(14, 2.5, 8)),
    packing=BlockPacking(
        256, 82,
        Packed("codes", byte=2, bits=8),
        Packed("signs", byte=34, bits=8),
        Packed("codes", byte=66, bits=2, each=4, shift=8),
        Packed("sub_scales", byte=74, bits=4, each=2),
        scale=0, sub_block=16, together=8))
IQ3_XXS = GgmlType(
    "iq3_xxs", 18, levels=Vectors("iq3_xxs", (4, 12, 20, 28, 36, 44, 52, 62)),
    sub_levels=[k / 4 for k in _ODD],
    fallback=IQ4_NL, search=Search(Kind.GRID, sweep=Sweep(12, 2, 12)),
    packing=BlockPacking(
        256, 98,
        Packed("codes", byte=2, bits=8),
        Packed("signs", byte=66, bits=7, each=4, pitch=4),
        Packed("sub_scales", byte=69, bit=4, bits=4, pitch=4),
        scale=0, together=4))
IQ3_S = GgmlType(
    "iq3_s", 21, levels=Vectors("iq3_s", range(1, 16, 2)), sub_levels=_ODD,
    fallback=IQ4_NL, search=Search(Kind.GRID, sweep=Sweep(4, 0.75, 6)),
    packing=BlockPacking(
        256, 110,
        Packed("codes", byte=2, bits=8),
        Packed("codes", byte=66, bits=1, each=8, shift=8),
        Packed("signs", byte=74, bits=8),
        Packed("sub_scales", byte=106, bits=4, each=2),
        scale=0, together=4))

# ---- Types that are only read ----
IQ1_S = GgmlType(
    "iq1_s", 19, levels=Vectors("iq1", (-8, 0, 8), shifts=(1, -1)),
    sub_levels=[k / 8 for k in _ODD[:8]],
    packing=BlockPacking(
        256, 50,
        Packed("codes", byte=2, bits=8),
        Packed("codes", byte=34, bits=3, each=4, pitch=2, shift=8),
        Packed("sub_scales", byte=35, bit=4, bits=3, pitch=2),
        Packed("codes", byte=35, bit=7, bits=1, each=4, pitch=2, shift=11, shared=True),
        scale=0, together=8))
IQ1_M = GgmlType(
    "iq1_m", 29, levels=Vectors("iq1", (-8, 0, 8), shifts=(1, -1)),
    sub_levels=[k / 8 for k in _ODD[:8]],
    packing=BlockPacking(
        256, 56,
        Packed("codes", byte=0, bits=8),
        Packed("codes", byte=32, bits=4, each=2, shift=8),
        Packed("sub_scales", byte=48, bits=3, each=4, pitch=2),
        *(Packed("scale", byte=49 + 2 * k, bit=4, bits=4, shift=4 * k) for k in range(4)),
        sub_block=16, together=8))
TQ1_0 = GgmlType(
    "tq1_0", 34, levels=[3 * code // 256 - 1 for code in range(256)],
    packing=BlockPacking(
        256, 54,
        Trits(byte=0, width=32, digits=5, first=0),
        Trits(byte=32, width=16, digits=5, first=160),
        Trits(byte=48, width=4, digits=4, first=240),
        scale=52))
TQ2_0 = GgmlType(
    "tq2_0", 35, levels=range(-1, 3),
    packing=BlockPacking(256, 66, Plane("codes", byte=0, bits=2, width=32), scale=64))
Q1_0 = GgmlType(
    "q1_0", 41, levels=(-1, 1),
    packing=BlockPacking(128, 18, Packed("codes", byte=2, bits=1, each=8), scale=0))
Q2_0 = GgmlType(
    "q2_0", 42, levels=range(-1, 3),
    packing=BlockPacking(64, 18, Packed("codes", byte=2, bits=2, each=4), scale=0))
NVFP4 = GgmlType(
    "ggml_nvfp4", 40, levels=_FLOAT4, sub_levels=[*_E4M3[:-1], 0, *_E4M3],
    packing=BlockPacking(
        64, 36,
        Packed("sub_scales", byte=0, bits=8),
        Plane("codes", byte=4, bits=4, width=8),
        sub_block=16))
# ggml makes these two of a product's inputs. The sums that they also hold are not read.
Q8_1 = GgmlType(
    "q8_1", 9, levels=_INT8,
    packing=BlockPacking(32, 36, Packed("codes", byte=4, bits=8), scale=0))
Q8_K = GgmlType(
    "q8_k", 15, levels=_INT8,
    packing=BlockPacking(
        256, 292, Packed("scale", byte=0, bits=32), Packed("codes", byte=4, bits=8)))
# fmt: on

EVERY_GGML_TYPE = [row for row in list(globals().values()) if isinstance(row, GgmlType)]
GGML_TYPES = [row for row in EVERY_GGML_TYPE if row.search]  # those that are written too
