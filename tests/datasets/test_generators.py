import numpy as np
import pytest
from numpy.testing import assert_array_equal

from skcsen import datasets

GENERATORS = [
    getattr(datasets, name)
    for name in datasets.__all__
    if name.startswith("make_") and "sparse" in name
]


@pytest.mark.parametrize("make_signals", GENERATORS)
def test_generator_is_reproducible_and_varies_supports(make_signals):
    assert_array_equal(make_signals(random_state=1), make_signals(random_state=1))
    assert len(np.unique(make_signals(20, random_state=1) != 0, axis=0)) > 15


@pytest.mark.parametrize("make_signals", GENERATORS)
def test_generator_applies_amplitude_distribution(make_signals):
    assert make_signals(amplitudes="positive").min() == 0
    assert set(make_signals(amplitudes="sign").ravel()) == {-1, 0, 1}
    values = make_signals(amplitudes="complex", random_state=0)
    assert values[values != 0].imag.var() == pytest.approx(0.5, rel=0.15)


def test_block_sparse_run_lengths_are_multiples_of_block_length():
    signals = datasets.make_block_sparse(50, 31, n_blocks=3, block_length=4, random_state=0)
    for row in signals:
        starts, ends = np.flatnonzero(np.diff(np.r_[0, row != 0, 0])).reshape(-1, 2).T
        assert (ends - starts).sum() == 12
        assert not ((ends - starts) % 4).any()


def test_tree_sparse_supports_are_rooted_subtrees():
    masks = datasets.make_tree_sparse(50, 64, n_nonzero_coefs=9, random_state=0) != 0
    assert_array_equal(masks.sum(axis=1), 9)
    assert (masks <= masks[:, np.arange(64) // 2]).all()


def test_blob_sparse_supports_are_contiguous_along_both_axes():
    masks = datasets.make_blob_sparse(50, (12, 20), random_state=0).reshape(50, 12, 20) != 0
    for axis in (1, 2):
        assert np.roll(masks, 1, axis)[masks].mean() > 0.5


def test_support_larger_than_signal_raises():
    with pytest.raises(ValueError, match="n_nonzero_coefs"):
        datasets.make_sparse_signals(1, 3, n_nonzero_coefs=5)
    with pytest.raises(ValueError, match="block_length"):
        datasets.make_block_sparse(1, 10, n_blocks=3, block_length=4)
