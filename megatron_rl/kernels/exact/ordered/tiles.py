"""What the kernels share: how rows are cut into tiles, and the arithmetic that a compiler cannot reorder."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
UNFUSED = {"enable_fp_fusion": False}  # a fused product and sum would round once, and only where the compiler likes

_TILE = 2048  # entries, unless one row has more


def whole_rows(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """Return the grid and the arguments of a kernel whose programs each take some whole rows."""
    columns = triton.next_power_of_2(width)
    each, warps = max(1, _TILE // columns), min(16, max(_TILE, columns) // 512)
    sizes = {"rows": rows, "WIDTH": width, "ROWS": each, "COLUMNS": columns, "num_warps": warps}
    return (triton.cdiv(rows, each),), sizes | UNFUSED


@triton.jit
def row_sums(values: tl.tensor) -> tl.tensor:
    """Return `[rows, 1]`, by adding neighbours until one is left. A sum of two has only one order."""
    if values.shape[1] == 1:
        return values
    else:
        return row_sums(tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2))


def count_tiles(rows: int, runs: int, tile_rows: int) -> int:
    """How many tiles `find_tile` needs for runs of any lengths. The host need not know those lengths."""
    return rows // tile_rows + runs


@triton.jit
def find_tile(
    tile: tl.tensor, ends: tl.tensor, runs: tl.tensor, SCALE: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a tile's run, its first row and the run's end, where run `r` ends before row `ends[r] * SCALE`.

    A run that starts at row `start` owns the tiles from `start // ROWS + r` on. The last of them may be empty.
    """
    run, last, start = tl.full((), 0, tl.int32), runs - 1, 0
    while run < last:
        middle = (run + last) // 2
        edge = tl.load(ends + middle).to(tl.int32) * SCALE
        if edge // ROWS + middle < tile:
            run, start = middle + 1, edge
        else:
            last = middle
    return run, start + (tile - run - start // ROWS) * ROWS, tl.load(ends + run).to(tl.int32) * SCALE
