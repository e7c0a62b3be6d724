import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

from skcsen import KSVD, CompressiveSensor

RANDOM_KINDS = ["gaussian", "bernoulli", "sparse_binary", "hadamard", "fourier"]


def make_sensing_matrix(kind, n_features=64, **options):
    sensor = CompressiveSensor(kind, random_state=0, **options)
    return sensor.fit(np.ones((1, n_features))).components_


@pytest.mark.parametrize("n_features", [64, 61])
@pytest.mark.parametrize("kind", RANDOM_KINDS)
def test_random_matrix_has_expected_shape_rank_and_column_norm(kind, n_features):
    A = make_sensing_matrix(kind, n_features, measurement_rate=0.5)
    assert A.shape == (n_features // 2, n_features)
    assert np.linalg.matrix_rank(A) == n_features // 2
    assert np.mean(np.linalg.norm(A, axis=0) ** 2) == pytest.approx(1, rel=0.1)


def test_bernoulli_and_sparse_binary_matrices_have_expected_entries():
    assert_array_equal(np.unique(make_sensing_matrix("bernoulli")), [-0.25, 0.25])
    assert_array_equal(np.count_nonzero(make_sensing_matrix("sparse_binary"), axis=0), 8)


@pytest.mark.parametrize(
    ("kind", "make_full_matrix"), [("hadamard", linalg.hadamard), ("fourier", linalg.dft)]
)
def test_hadamard_and_fourier_rows_match_scipy(kind, make_full_matrix):
    assert_allclose(
        8 * make_sensing_matrix(kind, measurement_rate=1), make_full_matrix(64), atol=1e-12
    )
    assert_allclose(make_sensing_matrix(kind)[0], 0.25)


def test_pca_matrix_uses_uncentred_second_moments():
    signals = 5 + np.random.default_rng(0).normal(size=(50, 12))
    A = CompressiveSensor("pca", n_measurements=3).fit(signals).components_
    expected = np.linalg.eigh(signals.T @ signals)[1][:, :-4:-1]
    assert_allclose(np.abs(A @ expected), np.eye(3), atol=1e-9)


@pytest.mark.parametrize(
    ("rate", "n_features", "expected_row_count"),
    [(0.29, 100, 29), (0.05, 784, 39), (0.01, 5, 1)],
)
def test_measurement_rate_determines_row_count(rate, n_features, expected_row_count):
    assert (
        len(make_sensing_matrix("gaussian", n_features, measurement_rate=rate))
        == expected_row_count
    )


def test_images_are_flattened():
    images = np.random.default_rng(0).integers(256, size=(3, 7, 9), dtype="uint8")
    sensor = CompressiveSensor(random_state=0)
    X = sensor.fit_transform(images)
    assert_allclose(X, images.reshape(3, 63).astype(float) @ sensor.components_.T)


@pytest.mark.parametrize("kind", ["gaussian", "fourier"])
def test_noise_matches_snr_and_noise_variance(kind):
    signals = np.random.default_rng(0).normal(size=(2, 8000))[:, :2000] * [[1], [1000]]
    sensor = CompressiveSensor(kind, measurement_rate=1, random_state=0).fit(signals)
    noiseless = sensor.transform(signals)
    noise = sensor.set_params(snr=10).transform(signals) - noiseless
    assert_allclose(noise.var(axis=1) / noiseless.var(axis=1), 0.1, rtol=0.1)
    noise = sensor.set_params(snr=None, noise_variance=4).transform(signals) - noiseless
    assert_allclose(noise.var(axis=1), 4, rtol=0.1)


def test_noise_is_batch_independent_but_differs_between_duplicate_rows():
    signals = np.random.default_rng(0).normal(size=(5, 16))
    sensor = CompressiveSensor(noise_variance=1, random_state=0).fit(signals)
    assert_allclose(sensor.transform(signals[::-2]), sensor.transform(signals)[::-2])
    assert len(np.unique(sensor.transform(np.zeros((5, 16))), axis=0)) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "duarte"}, "requires a real-valued dictionary"),
        ({"kind": "duarte", "dictionary": np.ones((9, 8))}, "rank at least"),
        ({"kind": "nope"}, "kind must be"),
        ({"measurement_rate": 25}, "measurement_rate"),
        ({"measurement_rate": np.nan}, "measurement_rate"),
        ({"n_measurements": 9}, "n_measurements"),
        ({"snr": 1, "noise_variance": 1}, "not both"),
        ({"kind": "pca", "n_measurements": 4}, "as many signals"),
    ],
)
def test_invalid_parameter_raises_descriptive_error(options, message):
    with pytest.raises(ValueError, match=message):
        CompressiveSensor(**options).fit(np.ones((2, 8)))


def test_oversized_matrix_raises_memory_error():
    with pytest.raises(MemoryError, match="GiB"):
        CompressiveSensor("pca").fit(np.ones((1, 10**6)))


def test_duarte_matrix_minimises_gram_distance_to_identity():
    rng = np.random.default_rng(0)
    atoms = rng.normal(size=(100, 32)) * 0.9 ** np.arange(32)

    def compute_gram_distance(A):
        gram = atoms @ A.T @ A @ atoms.T
        return np.linalg.norm(gram * gram.trace() / np.sum(gram**2) - np.eye(100))

    A = make_sensing_matrix("duarte", 32, dictionary=atoms)
    # sqrt(100 - 8) is the minimum over Gram matrices of rank 8.
    assert compute_gram_distance(A) == pytest.approx(np.sqrt(100 - 8))
    assert compute_gram_distance(A) < min(
        map(compute_gram_distance, rng.normal(size=(20, 8, 32)))
    )
    assert np.sum(A**2) == pytest.approx(32)


def test_duarte_matrix_for_orthonormal_basis_has_no_near_zero_column():
    assert (
        np.linalg.norm(make_sensing_matrix("duarte", dictionary=np.eye(64)), axis=0).min()
        > 0.4
    )


def test_duarte_matrix_whitens_learned_dictionary():
    signals = np.random.default_rng(0).normal(size=(100, 8))
    sensor = CompressiveSensor("duarte", dictionary=KSVD(12, max_iter=2)).fit(signals)
    sensed_atoms = sensor.dictionary_ @ sensor.components_.T
    assert_allclose(
        sensed_atoms.T @ sensed_atoms / np.sum(sensed_atoms[:, 0] ** 2),
        np.eye(2),
        atol=1e-8,
    )
