"""Rasterisation of the occluding shapes of the dead leaves image model."""

import numpy as np
from numpy.typing import NDArray

from skcsen._kernels.compile import compile_kernel


@compile_kernel
def paint_leaves(leaves: NDArray, labels: NDArray) -> None:
    """Set each zero pixel of ``labels`` to the index of the first leaf that covers it.

    A leaf is a scaled and rotated regular polygon with an optional concentric hole. The
    columns of ``leaves``, (n_leaves, 7), are the centre's y and x, the major and minor
    radius, the angle, the number of sides, and the hole's relative radius. Row 0 is unused.
    """
    height, width = labels.shape
    for index in range(1, len(leaves)):
        y, x, major_radius, minor_radius, angle, n_sides, hole_radius = leaves[index]
        cos = np.cos(angle)
        sin = np.sin(angle)
        sector_angle = 2 * np.pi / n_sides
        half_height = np.hypot(major_radius * sin, minor_radius * cos)
        half_width = np.hypot(major_radius * cos, minor_radius * sin)
        for i in range(max(0, int(y - half_height)), min(height, int(y + half_height) + 1)):
            for j in range(
                max(0, int(x - half_width)), min(width, int(x + half_width) + 1)
            ):
                if labels[i, j]:
                    continue
                # In the coordinates (u, v), the polygon is inscribed in the unit circle.
                u = ((j - x) * cos + (i - y) * sin) / major_radius
                v = ((i - y) * cos - (j - x) * sin) / minor_radius
                if u * u + v * v < 1:
                    normal_angle = np.arctan2(v, u) % sector_angle - sector_angle / 2
                    relative_radius = (
                        np.hypot(u, v) * np.cos(normal_angle) / np.cos(sector_angle / 2)
                    )
                    if hole_radius <= relative_radius < 1:
                        labels[i, j] = index
