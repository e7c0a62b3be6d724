import numpy as np
import pytest
import pywt
from numpy.testing import assert_allclose
from scipy import fft

from skcsen import LassoRecovery, dct_dictionary, steering_dictionary, wavelet_dictionary
from skcsen.metrics import reconstruction_snr


@pytest.mark.parametrize("shape", [13, (7, 9)])
def test_dct_coefficients_match_scipy(shape):
    signal = np.random.default_rng(0).normal(size=shape)
    assert_allclose(
        dct_dictionary(shape) @ signal.ravel(), fft.dctn(signal, norm="ortho").ravel()
    )


@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize("wavelet", ["haar", "sym8"])
@pytest.mark.parametrize(("shape", "level"), [(64, 6), (48, 4), ((8, 8), 3), ((28, 12), 2)])
def test_wavelet_coefficients_match_pywavelets(shape, level, wavelet):
    signal = np.random.default_rng(0).normal(size=shape)
    expected, _ = pywt.coeffs_to_array(
        pywt.wavedecn(signal, wavelet, "periodization", level)
    )
    assert_allclose(
        wavelet_dictionary(shape, wavelet) @ signal.ravel(), expected.ravel(), atol=1e-9
    )


@pytest.mark.parametrize(
    ("shape", "n_atoms"), [(61, 64), (250, 256), ((7, 9), 128), ((18, 22), 480), (1, 1)]
)
def test_wavelet_dictionary_is_tight_frame_for_non_dyadic_shapes(shape, n_atoms):
    dictionary = wavelet_dictionary(shape)
    assert len(dictionary) == n_atoms
    assert_allclose(dictionary.T @ dictionary, np.eye(np.prod(shape)), atol=1e-9)


@pytest.mark.parametrize("shape", [100, 150, 250, 300, 500, (14, 14), (18, 22)])
def test_smooth_signals_are_recovered_at_any_length(shape):
    rng = np.random.default_rng(0)
    coordinates = np.indices(np.atleast_1d(shape))
    times = sum(axis / axis.max() for axis in coordinates).ravel() / len(coordinates)
    y = 2 + np.sin(rng.uniform(3, 9, (5, 1)) * times)
    A = rng.normal(size=(len(times) // 2, len(times)))
    estimate = LassoRecovery(A, wavelet_dictionary(shape)).fit(y @ A.T).predict(y @ A.T)
    assert reconstruction_snr(y, estimate) > 28


def test_excessive_wavelet_level_and_dense_size_raise():
    with pytest.raises(ValueError, match="level"):
        wavelet_dictionary((8, 8), level=4)
    with pytest.raises(MemoryError, match="GiB"):
        dct_dictionary((512, 512)).toarray()


SQUARE_ARRAY = np.indices((3, 3)).reshape(2, -1).T / 2


@pytest.mark.parametrize(
    ("positions", "angles", "pair_pattern"),
    [
        (8, np.arange(181), r"\d+ and \d+"),
        (8, [10, 35, 145], "35 and 145"),
        (np.arange(8) + 0.3, [-30, 0, 30], "-30 and 30"),
        (SQUARE_ARRAY, [[0, 0], [20, 40], [20, -40]], r"\[20, 40\] and \[20, -40\]"),
    ],
    ids=["half turn", "front and back", "grating lobe", "above and below"],
)
def test_steering_dictionary_warns_of_ambiguous_directions(positions, angles, pair_pattern):
    with pytest.warns(
        UserWarning, match=f"ambiguous directions, such as {pair_pattern}"
    ) as caught:
        steering_dictionary(positions, angles)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("positions", "angles"),
    [
        (8, 20),
        (8, np.arange(-90, 91)),
        (2, np.linspace(89.9, 90, 1001)),
        (SQUARE_ARRAY, np.arange(361)),
        (SQUARE_ARRAY, [[0, 90], [45, 90]]),
    ],
    ids=["one direction", "one-degree grid", "fine grid at endfire", "full turn", "zenith"],
)
def test_steering_dictionary_accepts_unambiguous_directions(positions, angles):
    assert len(steering_dictionary(positions, angles)) == len(np.atleast_1d(angles))
