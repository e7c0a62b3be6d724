import numpy as np
import pytest
from sklearn.datasets import load_digits

from skcsen import datasets
from skcsen._base.grid import find_grid, resolve_grid


@pytest.mark.parametrize("n_samples", [40, 1000])
@pytest.mark.parametrize("shape", [(16, 16), (7, 9), (8, 32), (32, 8)])
def test_find_grid_infers_image_shape(shape, n_samples):
    masks = datasets.make_blob_sparse(n_samples, shape, random_state=0) != 0
    assert find_grid(masks) == shape


def test_find_grid_infers_shape_of_digits():
    assert find_grid(load_digits().data[:100] != 0) == (8, 8)


@pytest.mark.parametrize("n_samples", [1, 5, 40, 1000])
@pytest.mark.parametrize(
    "make_signals",
    [datasets.make_block_sparse, datasets.make_sparse_signals, datasets.make_tree_sparse],
)
def test_find_grid_returns_1d_shape_for_signals_of_square_length(make_signals, n_samples):
    assert find_grid(make_signals(n_samples, 256, random_state=0) != 0) == (256,)


def test_resolve_grid_uses_explicit_shape_and_rejects_invalid_shape():
    masks = np.eye(12, dtype=bool)
    assert resolve_grid(None, (3, 4, 1), masks) == (3, 4)
    assert resolve_grid([2, 6], (3, 4), masks) == (2, 6)
    assert resolve_grid(12, (3, 4), masks) == (12,)
    for grid_shape, row_shape in [((5, 2), (12,)), ((-3, -4), (12,)), (None, (2, 2, 3))]:
        with pytest.raises(ValueError, match="grid_shape"):
            resolve_grid(grid_shape, row_shape, masks)
