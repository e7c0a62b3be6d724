"""A small network that corrects each cell (patch) of a signal from its neighbourhood.

All cells share its weights, so it needs far fewer training signals than a dense network.
"""

import math
from collections.abc import Callable
from itertools import product
from types import ModuleType
from typing import NamedTuple

from skcsen._base.types import Shape, Tensor

N_HIDDEN_UNITS = 64
#: The height and width of an image's cell. A 1-D cell has ``CELL_LENGTH**2`` samples.
CELL_LENGTH = 4


class CellGrid(NamedTuple):
    """A partition of a grid into cells, each of which includes all channels."""

    shape: Shape  # height, width and depth
    cell_shape: tuple[int, int]  # the height and width of a cell
    cell_counts: tuple[int, int]  # the number of cells vertically and horizontally

    @classmethod
    def from_grid(cls, grid: Shape) -> "CellGrid":
        """Partition a ``grid`` of one, two or three axes."""
        shape = (1, *grid, 1) if len(grid) == 1 else (*grid, 1)[:3]
        cell_shape = (1, CELL_LENGTH**2) if shape[0] == 1 else (CELL_LENGTH, CELL_LENGTH)
        n_rows = math.ceil(shape[0] / cell_shape[0])
        n_columns = math.ceil(shape[1] / cell_shape[1])
        return cls(shape, cell_shape, (n_rows, n_columns))

    @property
    def neighbour_offsets(self) -> list[tuple[int, ...]]:
        """The offsets of the cells in a 3x3 neighbourhood, whose centre is (1, 1)."""
        axis_offsets = [range(3) if count > 1 else [1] for count in self.cell_counts]
        return list(product(*axis_offsets))

    @property
    def layers(self) -> list[tuple[int, int]]:
        """The shapes of the network's kernels."""
        cell_size = math.prod(self.cell_shape) * self.shape[2]
        return [
            (len(self.neighbour_offsets) * cell_size, N_HIDDEN_UNITS),
            (N_HIDDEN_UNITS, N_HIDDEN_UNITS),
            (N_HIDDEN_UNITS, cell_size),
        ]

    def compute_correction(
        self, rows: Tensor, apply_next_layer: Callable[[Tensor], Tensor], xp: ModuleType
    ) -> Tensor:
        """Return the additive correction of flat ``rows``, in their shape.

        Each call of ``apply_next_layer`` applies the next of the three dense layers.
        """
        height, width, depth = self.shape
        cell_height, cell_width = self.cell_shape
        n_rows, n_columns = self.cell_counts
        # Pad the height and width to multiples of `cell_shape`, plus a border of one cell.
        row_padding = (cell_height, cell_height + -height % cell_height)
        column_padding = (cell_width, cell_width + -width % cell_width)
        padding = ((0, 0), row_padding, column_padding, (0, 0))
        padded = xp.pad(xp.reshape(rows, (-1, *self.shape)), padding)
        cells = xp.reshape(
            padded, (-1, n_rows + 2, cell_height, n_columns + 2, cell_width * depth)
        )
        cells = xp.transpose(cells, (0, 1, 3, 2, 4))
        shifts = [
            cells[:, i : i + n_rows, j : j + n_columns] for i, j in self.neighbour_offsets
        ]
        inputs = xp.reshape(xp.concatenate(shifts, axis=3), (-1, self.layers[0][0]))

        hidden = xp.maximum(apply_next_layer(inputs), 0)
        hidden = xp.maximum(apply_next_layer(hidden), 0)
        outputs = apply_next_layer(hidden)

        cells = xp.reshape(
            outputs, (-1, n_rows, n_columns, cell_height, cell_width * depth)
        )
        padded = xp.transpose(cells, (0, 1, 3, 2, 4))
        padded = xp.reshape(
            padded, (-1, n_rows * cell_height, n_columns * cell_width, depth)
        )
        return xp.reshape(padded[:, :height, :width], (-1, math.prod(self.shape)))
