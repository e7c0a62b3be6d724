"""Fit a mixture to training data, and select its hyperparameters on validation rows."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from skcsen._base.arrays import (
    CoordinateTransform,
    cast_to_precision,
    compute_rms,
    compute_row_energies,
    is_complex,
)
from skcsen._base.fitting import draw_seed
from skcsen._base.holdout import (
    MIN_SELECTION_ROWS,
    compute_log_errors,
    has_lower_loss,
    split_validation_rows,
)
from skcsen._base.linear import compute_sorted_eigenvectors, solve_ridge
from skcsen._base.progress import make_progress_bar
from skcsen._base.types import FloatArray, IntArray
from skcsen._base.validation import check_integer_range, check_memory_limit
from skcsen._mixture.clusters import assign_clusters, compute_pca_embedding, refine_clusters
from skcsen._mixture.decoder import (
    MAX_MIXTURE_VALUES,
    MixtureDecoder,
    MixtureHyperparameters,
    PooledGaussian,
    compute_max_rank,
)
from skcsen._mixture.denoiser import MAX_RANK
from skcsen._mixture.disclosure import (
    has_enough_signals,
    label_distinct_signals,
    merge_small_clusters,
    select_typical_rows,
    sketch_rows,
)
from skcsen._mixture.gaussians import GaussianComponent, GaussianMixtureModel
from skcsen._mixture.regression import JointMoments
from skcsen.operators._noise import NoiseModel

#: The largest number of clusters that the search evaluates.
MAX_CLUSTERS = 128
#: The minimum mean cluster size that the search evaluates.
MIN_ROWS_PER_CLUSTER = 8


class MixtureLearner:
    """Fits mixtures to measurements ``X`` and signals ``y``, or to a subset of their rows.

    If ``noise`` is given, components model the noise-free measurements ``y @ matrix.T``.
    Otherwise they model ``X``, including its noise. The components are the clusters of
    ``y`` at three resolutions, whose boundaries differ: ``n_clusters``, ``n_clusters // 2``
    and ``n_clusters // 4``.

    If ``features`` is given, the mixture is a proxy, which only has to locate large
    coefficients under any noise. Its components are the k-means clusters of ``features``,
    and its validation loss is the squared error.

    ``rows``, ``train_indices`` and ``validation_indices`` exclude samples that would
    dominate the saved moments.
    """

    def __init__(
        self,
        X: NDArray,
        y: NDArray,
        groups: NDArray,
        matrix: NDArray | None,
        noise: NoiseModel | None,
        rng: np.random.Generator,
        rank: int | None = None,
        features: FloatArray | None = None,
    ) -> None:
        self.X = X
        self.y = y
        self.is_proxy = features is not None
        self.is_multiresolution = not self.is_proxy
        self.sketch = sketch_rows(y)
        self.signal_labels = label_distinct_signals(self.sketch)
        inliers = select_typical_rows(self.sketch, self.signal_labels)
        if noise is None:
            # Exclude outliers of ``X`` too: its moments are saved, and a binary ``y``
            # contains no information on the scale of ``X``.
            inliers = inliers[select_typical_rows(X[inliers], self.signal_labels[inliers])]

        self.inputs = (noise or NoiseModel()).make_coordinates()
        self.inputs.scale = compute_rms(self.inputs.transform(X[inliers]))
        self.inputs.is_split = is_complex(X, matrix)
        self.outputs = CoordinateTransform(compute_rms(y[inliers]), is_complex(y))
        m = self.inputs.transform(X[:1]).shape[1]
        n = y.shape[1] * (1 + is_complex(y))
        check_memory_limit("The measurements' covariance with the signals", (m, m + n))
        # The training data in the ``inputs`` and ``outputs`` coordinates.
        self.measurements = self.inputs.transform(X)
        self.signals = cast_to_precision(self.outputs.transform(y), X.dtype)
        self.max_energy = float(compute_row_energies(self.measurements)[inliers].max())
        noise_model = (
            NoiseModel(nominal_log_odds=0) if self.is_proxy else noise or NoiseModel()
        )
        self.noise = noise_model.convert_to_coordinates(self.inputs)
        self.matrix = (
            None if matrix is None else self.inputs.transform_matrix(matrix, self.outputs)
        )
        if noise is not None:
            self.measurements = self.signals @ np.asarray(self.matrix, self.signals.dtype).T

        validation_indices, train_indices = split_validation_rows(groups[inliers], rng)
        self.validation_indices = inliers[validation_indices]
        self.train_indices = inliers[train_indices]
        self.rows = np.r_[self.validation_indices, self.train_indices]
        self.seed = draw_seed(rng)
        self.rank = min(m, rank or compute_max_rank(m, n))
        if self.rank < m:
            axes = compute_sorted_eigenvectors(
                np.cov(self.measurements[self.train_indices[:20_000]].T, bias=True)
            )
            self.inputs.rotation = axes.astype(self.signals.dtype)
            self.measurements = self.measurements @ self.inputs.rotation
            self.matrix = None if self.matrix is None else axes.T @ self.matrix
        self.embedding = compute_pca_embedding(
            self.signals if features is None else features, self.rows, self.seed
        )
        # Maps a number of clusters to each row's label, which is -1 for an excluded row.
        self.cluster_labels = {1: np.zeros(len(X), int)}
        self.settings = MixtureHyperparameters(evidence=24 if self.is_proxy else 12)
        self.validation_decoder: MixtureDecoder | None = (
            None  # fitted to ``train_indices`` only
        )

    def search(
        self, n_clusters: int | None, verbose: bool | None, max_cost: float = 1e12
    ) -> None:
        """Select ``settings`` by coordinate search on the validation loss.

        If ``n_clusters`` is ``None``, it is selected too, such that computing the weights
        of one row takes about ``max_cost`` multiplications at most.
        """
        if n_clusters is not None:
            check_integer_range(n_clusters, "n_components", 1, len(self.X))
            shape = (n_clusters, self.rank, self.rank + self.signals.shape[1])
            check_memory_limit("The mixture", shape)
            self.is_multiresolution = False
        if len(self.X) < MIN_SELECTION_ROWS or not len(self.validation_indices):
            self.settings = MixtureHyperparameters(n_clusters or 1)
            return
        X = self.X[self.validation_indices]
        y = self.y[self.validation_indices]
        global_moments = self._compute_global_moments(self.train_indices)
        best_pooled = self._make_pooled_gaussian(global_moments, self.settings)
        best_losses = None

        def tune_hyperparameter(
            name: str, values: Iterable[float], *, stops_early: bool = False
        ) -> bool:
            """Evaluate ``values`` in order, and return whether any was accepted.

            With ``stops_early``, the first value that does not improve ends the loop.
            """
            nonlocal best_pooled, best_losses
            initial_settings = self.settings
            for value in values:
                settings = replace(self.settings, **{name: value})  # type: ignore[arg-type]
                pooled = best_pooled
                if settings.global_shrinkage != self.settings.global_shrinkage:
                    pooled = self._make_pooled_gaussian(global_moments, settings)
                if name == "evidence" and self.validation_decoder:
                    regressions = replace(
                        self.validation_decoder.regressions,
                        inverse_temperature=settings.compute_inverse_temperature(self.rank),
                    )
                    decoder = replace(self.validation_decoder, regressions=regressions)
                else:
                    decoder = self._fit_decoder(pooled, self.train_indices, settings)
                losses = self._compute_losses(decoder.predict(X).signals, y)
                progress_bar.update()
                if best_losses is None or has_lower_loss(losses, best_losses, 0):
                    self.settings = settings
                    self.validation_decoder = decoder
                    best_pooled = pooled
                    best_losses = losses
                elif stops_early:
                    break
            return self.settings is not initial_settings

        with make_progress_bar(
            None, "Choosing the mixture", verbose, "model"
        ) as progress_bar:
            tune_hyperparameter(
                "global_shrinkage", [1 / 64, 0, 1 / 8, 1 / 2, 2, 8, 64, 4096]
            )
            if n_clusters:
                best_losses = None  # accept ``n_clusters`` regardless of its loss
                tune_hyperparameter("n_clusters", [n_clusters])
            else:
                tune_hyperparameter("n_clusters", self._list_cluster_counts(max_cost))
            if self.settings.n_clusters > 1:
                if not tune_hyperparameter("shrinkage", [2, 8], stops_early=True):
                    tune_hyperparameter(
                        "shrinkage", [1 / 8, 1 / 32, 1 / 256, 1 / 4096], stops_early=True
                    )
                tune_hyperparameter("evidence", [6, 12, 24, 48, 192])

    def make_decoder(self, rows: IntArray) -> MixtureDecoder:
        """Return the decoder fitted to the samples ``rows``, with the selected settings."""
        pooled = self._make_pooled_gaussian(
            self._compute_global_moments(rows), self.settings
        )
        return self._fit_decoder(pooled, rows, self.settings)

    def make_mixture(
        self, rows: IntArray, codes: NDArray | None = None
    ) -> GaussianMixtureModel:
        """Return the mixture of ``y[rows]`` or, at the finest resolution, of ``codes``."""
        if codes is None:
            coordinates = self.outputs
            samples = self.signals
            clusters = self.get_cluster_members(rows, self.is_multiresolution)
            rank = max(16, MAX_MIXTURE_VALUES // (len(clusters) * samples.shape[1]))
        else:
            coordinates = CoordinateTransform(compute_rms(codes), is_complex(codes))
            clusters = self.get_cluster_members(rows)
            # ``MixtureDenoiser`` uses only float32 and at most ``MAX_RANK`` axes.
            samples = coordinates.transform(codes).astype(np.float32)
            rank = MAX_RANK * (1 + coordinates.is_split)
        max_rank = MAX_MIXTURE_VALUES // samples.shape[1]
        return GaussianMixtureModel(
            coordinates=coordinates,
            components=[
                GaussianComponent.from_rows(samples[members], rank) for members in clusters
            ],
            overall=GaussianComponent.from_rows(samples[rows], max_rank),
            independent=_fit_diagonal_gaussian(samples[rows[:2000]]),
            settings=self.settings,
            max_energy=float(compute_row_energies(samples)[self.rows].max()),
        )

    def get_cluster_members(
        self,
        rows: IntArray,
        is_multiresolution: bool = False,
        n_clusters: int | None = None,
    ) -> list[IntArray]:
        """Return, for each component, the indices in ``rows`` that belong to it."""
        n_clusters = n_clusters or self.settings.n_clusters
        cluster_counts = [n_clusters]
        if is_multiresolution:
            coarser_counts = (n_clusters // 2, n_clusters // 4)
            cluster_counts += [count for count in coarser_counts if count > 1]
        members = []
        for count in cluster_counts:
            if count not in self.cluster_labels:
                self.cluster_labels[count] = self._assign_clusters(count)
            labels = self.cluster_labels[count][rows]
            clusters = [rows[labels == label] for label in np.unique(labels[labels >= 0])]
            members += clusters or [rows]
        return members

    def _assign_clusters(self, n_clusters: int) -> IntArray:
        """Return each row's cluster, or -1, such that no signal dominates a cluster."""
        points = self.embedding[self.rows]
        signal_labels = self.signal_labels[self.rows]
        norms = np.sqrt(compute_row_energies(self.sketch)[self.rows])
        labels = assign_clusters(points, n_clusters, self.seed)
        if not self.is_proxy:
            labels = refine_clusters(points, labels)
        labels = merge_small_clusters(points, labels, signal_labels, norms)
        result = np.full(len(self.X), -1)
        for label in np.unique(labels):
            indices = np.flatnonzero(labels == label)
            sketch = self.sketch[self.rows[indices]]
            indices = indices[select_typical_rows(sketch, signal_labels[indices])]
            if has_enough_signals(signal_labels[indices], norms[indices]):
                result[self.rows[indices]] = label
        return result

    def estimate_inflation(self) -> float:
        """Return the factor, at least 1, that calibrates 90% intervals on validation."""
        if self.validation_decoder is None:
            return 1.0
        indices = self.validation_indices[:500]
        y = self.y[indices]
        solution = self.validation_decoder.predict(self.X[indices], "variances")
        errors = np.abs(solution.signals - y)
        # Exclude exact zeros of ``y``, which may be the majority and would bias
        # ``z_scores`` downwards.
        mask = (solution.variances > 1e-6 * solution.variances.mean()) & (y != 0)
        z_scores = errors[mask] / np.sqrt(solution.variances[mask])
        if not len(z_scores):
            return 1.0
        # The 0.9 quantile of the magnitude of a standard complex or real Gaussian.
        normal_quantile = np.sqrt(np.log(10)) if self.outputs.is_split else ndtri(0.95)
        return max(1.0, float(np.quantile(z_scores, 0.9) / normal_quantile))

    def _compute_losses(self, estimates: NDArray, y: NDArray) -> FloatArray:
        """Return each row's mean squared error for a proxy, and otherwise its log error."""
        scale = self.outputs.scale
        if self.is_proxy:
            return compute_row_energies((estimates - y) / scale) / y.shape[1]
        return compute_log_errors(estimates, y, scale)

    def _fit_decoder(
        self, pooled: PooledGaussian, rows: IntArray, settings: MixtureHyperparameters
    ) -> MixtureDecoder:
        """Return the decoder of the clusters of ``rows``, shrunk towards ``pooled``."""
        clusters = self.get_cluster_members(
            rows, self.is_multiresolution, settings.n_clusters
        )
        components = (
            JointMoments.from_rows(
                self.measurements, self.signals, rows=members, rank=self.rank
            )
            for members in clusters
        )
        regressions = pooled.make_component_regressions(components, len(clusters), settings)
        return MixtureDecoder(
            inputs=self.inputs,
            outputs=self.outputs,
            regressions=regressions,
            shared=pooled.shared,
            max_energy=self.max_energy,
        )

    def _make_pooled_gaussian(
        self,
        global_moments: tuple[JointMoments, JointMoments],
        settings: MixtureHyperparameters,
    ) -> PooledGaussian:
        """Shrink the result of :meth:`_compute_global_moments` by ``global_shrinkage``."""
        sample_moments, independent_moments = global_moments
        pseudo_count = settings.global_shrinkage * self.measurements.shape[1]
        return PooledGaussian(
            sample_moments.shrink_towards(independent_moments, pseudo_count),
            noise=self.noise,
            rank=self.rank,
            dtype=self.signals.dtype,
        )

    def _compute_global_moments(self, rows: IntArray) -> tuple[JointMoments, JointMoments]:
        """Return the sample moments of ``rows``, and those under independent features."""
        m = self.measurements.shape[1]
        subsample = rows[:2000]
        moments = JointMoments.from_rows(self.measurements, self.signals, rows=rows, rank=m)
        diagonal_gaussian = _fit_diagonal_gaussian(self.signals[subsample])
        if self.matrix is not None:
            return moments, diagonal_gaussian.compute_moments(self.matrix)
        centered_y = self.signals[subsample] - moments.mean_y
        centered_x = self.measurements[subsample] - moments.mean_x
        estimated_matrix = solve_ridge(centered_y, centered_x, 1e-2).T
        independent = diagonal_gaussian.compute_moments(estimated_matrix)
        # Model the variance that ``estimated_matrix`` does not explain as white noise.
        residual_variance = max(0, (moments.cov_x - independent.cov_x).trace() / m)
        return moments, independent._replace(
            cov_x=independent.cov_x + residual_variance * np.eye(m)
        )

    def _list_cluster_counts(self, max_cost: float) -> list[int]:
        """Return the candidate values above 1 of ``n_clusters``, within the size limits."""
        n_columns = self.measurements.shape[1] + self.signals.shape[1]
        components_per_cluster = 1.75 if self.is_multiresolution else 1
        max_count = min(
            MAX_CLUSTERS,
            len(self.X) // MIN_ROWS_PER_CLUSTER,
            int(MAX_MIXTURE_VALUES / (components_per_cluster * self.rank * n_columns)),
            max(16, int(max_cost / (components_per_cluster * self.rank**2))),
        )
        counts = [count for count in (4, 16, 64) if count <= max_count / 1.5]
        return [*counts, max_count] if max_count > 1 else []


def _fit_diagonal_gaussian(rows: FloatArray) -> GaussianComponent:
    """Fit independent features, with variances shrunk towards their mean.

    The shrinkage is the fraction of the variances' dispersion that is sampling error.
    """
    mean = rows.mean(axis=0, dtype=float)
    squared_deviations = np.square(rows - mean)
    variances = squared_deviations.mean(axis=0)
    sampling_variance = squared_deviations.var(axis=0).mean() / len(rows)
    weight = 1 - sampling_variance / max(variances.var(), sampling_variance, 1e-30)
    return GaussianComponent(
        count=len(rows),
        mean=mean,
        factor=np.empty((0, len(mean))),
        remainder=weight * variances + (1 - weight) * variances.mean(),
    )
