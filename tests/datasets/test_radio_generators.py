import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skcsen.datasets import make_activity_frames, make_array_snapshots, make_channels


@pytest.mark.parametrize("group_size", [1, 4])
def test_activity_frames_have_requested_statistics(group_size):
    X, y, A = make_activity_frames(
        3000,
        20,
        n_measurements=5,
        n_antennas=2,
        activity=0.2,
        group_size=group_size,
        random_state=0,
    )
    masks = y[:, 0] != 0
    assert_array_equal(masks, y[:, 1] != 0)
    statistics = masks.mean(), np.mean(np.abs(y[y != 0]) ** 2), np.var(X - y @ A.T)
    assert_allclose(statistics, [0.2, 1, 0.1], rtol=0.05)
    assert_array_equal((np.corrcoef(masks.T) > 0.5).sum(axis=1), group_size)


@pytest.mark.parametrize(("coherent", "rank"), [(False, 2), (True, 1)])
def test_array_snapshots_have_expected_signal_subspace_and_noise_variance(coherent, rank):
    parameters = {"n_snapshots": 4000, "snr": 20, "coherent": coherent, "jitter": 5}
    (x,), (angles,) = make_array_snapshots(
        1, [0, 30], positions=6, random_state=0, **parameters
    )
    eigenvalues, eigenvectors = np.linalg.eigh(x.T @ x.conj() / len(x))
    assert_allclose(eigenvalues[:-rank], 0.01, rtol=0.1)
    steering_vectors = np.exp(
        1j * np.pi * np.outer(np.arange(6), np.sin(np.radians(angles)))
    )
    assert np.linalg.lstsq(steering_vectors, eigenvectors[:, -rank:])[1].max() < 1e-4
    assert 0 < abs(angles[0]) <= 5


def test_channel_covariance_matches_angular_spread():
    y = make_channels(4000, 12, max_angle=0, angular_spread=3, random_state=0)
    # Characteristic function of the Laplace distribution, with sin(angle) ~ angle.
    expected = 1 / (1 + (np.pi * np.arange(12) * np.radians(3)) ** 2 / 2)
    assert_allclose(y[:, 0].conj() @ y / len(y), expected, atol=0.05)


@pytest.mark.parametrize(
    ("make_dataset", "name"),
    [
        (make_activity_frames, "activity"),
        (make_array_snapshots, "jitter"),
        (make_channels, "max_clusters"),
    ],
)
def test_invalid_parameter_raises_with_its_name(make_dataset, name):
    with pytest.raises(ValueError, match=name):
        make_dataset(**{name: -1})
