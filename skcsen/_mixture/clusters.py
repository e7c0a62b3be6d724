"""Cluster training rows: k-means in a PCA embedding, refined by hard-assignment EM."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

from skcsen._base.arrays import compute_row_energies, generate_row_slices
from skcsen._base.types import FloatArray, IntArray

#: The number of principal components in which rows are clustered.
EMBEDDING_SIZE = 48
#: The maximum number of rows to which k-means is fitted.
MAX_KMEANS_ROWS = 20_000
#: The approximate multiplication budget of EM, and the bounds on its iteration count.
EM_COST = 1e11
MIN_EM_ITERATIONS = 4
MAX_EM_ITERATIONS = 20


def compute_pca_embedding(rows: FloatArray, order: IntArray, seed: int) -> FloatArray:
    """Return the leading principal components of ``rows``, which have unit power.

    The axes are fitted to the first 5000 of the shuffled indices ``order``.
    """
    sample = rows[order[:5000]].astype(float)
    mean = sample.mean(axis=0)
    axes = randomized_svd(sample - mean, EMBEDDING_SIZE, random_state=seed)[2]
    points = np.vstack(
        [(rows[chunk] - mean) @ axes.T for chunk in generate_row_slices(*rows.shape)]
    )
    # Quantize ``points``, so that rows that differ only by rounding error become equal.
    return np.round(points * 4096) / 4096


def assign_clusters(points: FloatArray, n_clusters: int, seed: int) -> IntArray:
    """Return the k-means label of each of ``points``, which must be shuffled."""
    sample = points[:MAX_KMEANS_ROWS]
    n_distinct = len(np.unique(sample, axis=0))
    kmeans = KMeans(min(n_clusters, n_distinct), max_iter=30, random_state=seed)
    # Use one thread, since multithreaded k-means has a nondeterministic summation order.
    with threadpool_limits(1, user_api="openmp"):
        return kmeans.fit(sample).predict(points)


def refine_clusters(points: FloatArray, labels: IntArray) -> IntArray:
    """Update ``labels`` in place by hard-assignment EM for full-covariance Gaussians."""
    n_rows, dimension = points.shape
    n_clusters = int(labels.max()) + 1
    pooled_covariance = np.diag(points.var(axis=0) + 1e-6)
    homogeneous_points = np.c_[points, np.ones(n_rows)].astype(np.float32)
    iteration_cost = n_rows * n_clusters * dimension**2
    max_iter = int(np.clip(EM_COST / iteration_cost, MIN_EM_ITERATIONS, MAX_EM_ITERATIONS))
    for _ in range(max_iter):
        unique_labels, counts = np.unique(labels, return_counts=True)
        affine_maps = np.empty((len(unique_labels), dimension, dimension + 1), np.float32)
        log_offsets = np.log(counts)
        for k, label in enumerate(unique_labels):
            members = points[labels == label]
            mean = members.mean(axis=0)
            scatter = (members - mean).T @ (members - mean)
            # Add 4 pseudo-samples of ``pooled_covariance``, rescaled to the cluster's
            # variance, so that ``covariance`` is nonsingular for a cluster with few
            # members.
            scale = (np.trace(scatter) / np.trace(pooled_covariance) + 0.1) / len(members)
            covariance = (scatter + 4 * scale * pooled_covariance) / (len(members) + 4)
            whitener = np.linalg.inv(
                np.linalg.cholesky(covariance + 1e-8 * np.eye(dimension))
            )
            affine_maps[k] = np.c_[whitener, -whitener @ mean]
            log_offsets[k] += np.log(whitener.diagonal()).sum()
        stacked_maps = affine_maps.reshape(-1, dimension + 1)
        previous_labels = labels.copy()
        for chunk in generate_row_slices(n_rows, len(stacked_maps), 2**21):
            whitened = (homogeneous_points[chunk] @ stacked_maps.T).reshape(-1, dimension)
            distances = compute_row_energies(whitened).reshape(-1, len(unique_labels))
            labels[chunk] = unique_labels[np.argmax(log_offsets - distances / 2, axis=1)]
        if np.mean(labels != previous_labels) < 0.002:
            break
    return labels
