"""Arrange the atoms on a 2-D grid, with one rectangular block for each class."""

import math

import numpy as np

from skcsen._base.types import IntArray


def compute_block_layout(atom_classes: IntArray) -> tuple[tuple[int, int], IntArray]:
    """Return the grid shape, and each atom's index in the flattened grid.

    ``atom_classes`` is sorted. The blocks form up to two horizontal strips, and are filled
    in column-major order. Their common height minimises the number of unused cells, subject
    to an aspect ratio of about 1/2 to 2 for a class of median size.
    """
    class_sizes = np.bincount(atom_classes)
    square_length = math.sqrt(np.median(class_sizes))
    max_height = math.floor(square_length * 1.42)
    min_height = math.ceil(square_length / 1.42)
    heights = np.arange(max_height, min_height - 1, -1)
    unused_cell_counts = [(-class_sizes % height).sum() for height in heights]
    block_height = int(heights[np.argmin(unused_cell_counts)])
    block_widths = -(-class_sizes // block_height)  # ceiling division

    column_offsets = np.cumsum(block_widths) - block_widths
    is_lower_strip = column_offsets + block_widths / 2 > block_widths.sum() / 2
    column_offsets -= is_lower_strip * block_widths[~is_lower_strip].sum()
    grid_height = block_height * (2 if is_lower_strip.any() else 1)
    grid_width = int((column_offsets + block_widths).max())

    class_offsets = np.cumsum(class_sizes) - class_sizes
    indices_in_class = np.arange(len(atom_classes)) - class_offsets[atom_classes]
    rows = block_height * is_lower_strip[atom_classes] + indices_in_class % block_height
    columns = column_offsets[atom_classes] + indices_in_class // block_height
    return (grid_height, grid_width), rows * grid_width + columns
