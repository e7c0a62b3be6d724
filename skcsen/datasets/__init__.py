"""Generators of structured sparse signals, and loaders of four public data sets."""

from skcsen.datasets._generators import (
    make_blob_sparse,
    make_block_sparse,
    make_sparse_signals,
    make_tree_sparse,
)
from skcsen.datasets._leaves import make_dead_leaves
from skcsen.datasets._loaders import (
    fetch_bsd,
    fetch_mitbih_ecg,
    fetch_mnist,
    fetch_yaleb,
    get_data_home,
)
from skcsen.datasets._radio import make_activity_frames, make_array_snapshots, make_channels

__all__ = [
    "fetch_bsd",
    "fetch_mitbih_ecg",
    "fetch_mnist",
    "fetch_yaleb",
    "get_data_home",
    "make_activity_frames",
    "make_array_snapshots",
    "make_blob_sparse",
    "make_block_sparse",
    "make_channels",
    "make_dead_leaves",
    "make_sparse_signals",
    "make_tree_sparse",
]
