"""How large a tile may be before it runs out of registers. The shape changes the speed, and never a result."""

from layerswarm.engine.cpu.jit import FEATURES

# By format (bf16, int8, int4, mxfp4): the most rows in a tile, and the panels in a tile of one, two and more rows.
# Rows are shared evenly among tiles, and the tiles of one product must come to the same number of panels.
WIDE = (6, 6, 6, 6), ((4, 4, 4), (4, 4, 4), (2, 2, 2), (2, 2, 2))  # 32 registers, each as wide as a panel
NARROW = (6, 4, 4, 4), ((4, 2, 1), (2, 1, 1), (2, 1, 1), (2, 1, 1))

TILE_ROWS, TILE_PANELS = WIDE if "avx512bw" in FEATURES else NARROW
