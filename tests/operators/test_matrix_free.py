"""Matrix-free operators, compared with reference implementations of their definitions."""

import pickle
from functools import partial

import numpy as np
import pytest
import pywt
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, linalg, ndimage, signal, sparse

import skcsen
from skcsen import (
    BlockOperator,
    CompressiveSensor,
    ConvolutionOperator,
    DCTOperator,
    FourierOperator,
    HadamardOperator,
    SamplingOperator,
    WaveletOperator,
    hadamard_order,
    line_mask,
    radial_mask,
    variable_density_mask,
)
from skcsen.operators._adapter import convert_to_operator
from skcsen.operators._composed import SensedDictionary, WeightedOperator


def draw_complex_normal(rng, *shape):
    return rng.normal(size=(*shape, 2)) @ [1, 1j]


def extract_blocks(image, block_shape):
    padded = np.pad(
        image, [(0, -a % b) for a, b in zip(image.shape, block_shape, strict=True)]
    )
    corners = np.ndindex(*np.floor_divide(padded.shape, block_shape))
    starts = (np.multiply(corner, block_shape) for corner in corners)
    return np.array(
        [padded[*map(slice, start, start + block_shape)].ravel() for start in starts]
    )


def generate_operator_cases(shape, seed=0):
    """Yield (operator, reference function) for each operator type on images of `shape`."""
    rng = np.random.default_rng(seed)
    n = np.prod(shape)
    ndim = len(shape)
    mask = rng.random(shape) < 0.5
    coil_maps = draw_complex_normal(rng, 3, *shape)
    mask.flat[0] = True
    yield SamplingOperator(mask), lambda y: y[mask]
    yield FourierOperator(mask), lambda y: np.fft.fftn(y, norm="ortho")[mask]
    yield (
        FourierOperator(mask, coil_maps),
        lambda y: [np.fft.fftn(coil * y, norm="ortho")[mask] for coil in coil_maps],
    )
    padded_shape = 2 ** np.ceil(np.log2(shape)).astype(int)
    rows = rng.permutation(padded_shape.prod())[: max(1, n // 2)]
    gains = rng.normal(size=shape)
    H = linalg.hadamard(padded_shape.prod())[rows].reshape(-1, *padded_shape)[
        :, *map(slice, shape)
    ]
    H = H.reshape(len(rows), n)
    yield (
        HadamardOperator(shape, rows),
        lambda y: H @ y.ravel() / np.sqrt(padded_shape.prod()),
    )
    yield (
        HadamardOperator(shape, rows, binary=True, gains=gains),
        lambda y: (H > 0) @ (gains * y).ravel(),
    )
    kernel = rng.normal(
        size=[min(axis_length, 2 + axis) for axis, axis_length in enumerate(shape)]
    )
    for mode, stride in [("wrap", 1), ("wrap", 2), ("constant", 2)]:
        strided_slices = (slice(None, None, stride),) * ndim
        yield (
            ConvolutionOperator(kernel, shape, stride, mode=mode),
            lambda y, mode=mode, strided_slices=strided_slices: ndimage.convolve(
                y, kernel, mode=mode
            )[strided_slices],
        )
    yield (
        ConvolutionOperator(1j * kernel, shape, mode="valid"),
        lambda y: signal.convolve(y, 1j * kernel, "valid"),
    )
    block_shape = (2, 3, 1)[:ndim]
    matrix = draw_complex_normal(rng, 2, np.prod(block_shape))
    yield (
        BlockOperator(matrix, shape, block_shape),
        lambda y: extract_blocks(y, block_shape) @ matrix.T,
    )
    yield DCTOperator(shape), lambda y: fft.dctn(y, norm="ortho")


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple), st.integers(0, 9))
def test_operator_and_adjoint_match_reference(shape, seed):
    rng = np.random.default_rng(seed)
    y = draw_complex_normal(rng, 2, *shape)
    for A, apply_reference in generate_operator_cases(shape, seed):
        flat = y.reshape(2, -1)
        X = draw_complex_normal(rng, 2, A.shape[0])
        expected = np.array([np.ravel(apply_reference(image)) for image in y])
        assert A.signal_shape == shape
        assert_allclose(A.apply(y), expected, atol=1e-9)
        assert_allclose(flat @ A.T, expected, atol=1e-9)
        assert_allclose(flat @ A.toarray().T, expected, atol=1e-9)
        assert_allclose(A.apply_adjoint(X), X @ A.toarray().conj(), atol=1e-9)


@pytest.mark.parametrize("shape", [(64,), (8, 6), (4, 4, 2)])
def test_operator_supports_uint8_float32_ridge_and_pickling(shape):
    rng = np.random.default_rng(0)
    y = rng.integers(256, size=(2, *shape), dtype="uint8")
    penalty = np.array([[0.3], [2]])
    extra_operators = (
        WaveletOperator(shape, "db2", 1),
        convert_to_operator(draw_complex_normal(rng, 9, y[0].size)),
    )
    for A in [*(A for A, _ in generate_operator_cases(shape)), *extra_operators]:
        matrix = A.toarray()
        flat = y.reshape(2, -1)
        X = A.apply(flat)
        assert_allclose(X, (flat * 1.0) @ matrix.T, atol=1e-8)
        X_float32 = A.apply(flat.astype("float32"))
        assert X_float32.real.dtype == A.apply_adjoint(X_float32).real.dtype == "float32"
        solution = A.ridge(X, penalty, 300)
        gradient = (X - solution @ matrix.T) @ matrix.conj() - penalty * solution
        assert np.abs(gradient).max() < 1e-8 * np.abs(X @ matrix.conj()).max()
        assert_array_equal(pickle.loads(pickle.dumps(A)).apply(flat), X)


@pytest.mark.parametrize("shape", [(32,), (16, 8), (8, 4, 8)])
@pytest.mark.parametrize("wavelet", ["haar", "db3", "bior2.2"])
@pytest.mark.filterwarnings("ignore:Level value")
def test_wavelet_operator_matches_pywavelets(shape, wavelet):
    y = draw_complex_normal(np.random.default_rng(0), *shape)
    W = WaveletOperator(shape, wavelet, 2)
    codes, band_slices = pywt.coeffs_to_array(pywt.wavedecn(y, wavelet, "periodization", 2))
    assert_allclose(W.apply_adjoint(codes.reshape(1, -1))[0], y.ravel(), atol=1e-9)
    assert_allclose(W.apply_adjoint(np.eye(y.size)), W.toarray(), atol=1e-12)
    bands = [
        band_slices[0],
        *(band for level in band_slices[1:] for band in level.values()),
    ]
    labels = [np.unique(W._bands.reshape(shape)[band]).item() for band in bands]
    assert len(set(labels)) == len(bands)


def test_convolution_and_block_operators_process_channels_independently():
    rng = np.random.default_rng(0)
    y = rng.random((6, 8, 3))
    kernel = rng.random((3, 3))
    matrix = rng.random((2, 4))
    blurred = ndimage.convolve(y, kernel, mode="wrap", axes=(0, 1))[::2, ::2]
    assert_allclose(ConvolutionOperator(kernel, y.shape, 2).apply([y])[0], blurred.ravel())
    expected = extract_blocks(y, (2, 2, 1)) @ matrix.T
    assert_allclose(BlockOperator(matrix, y.shape, 2).apply([y])[0], expected.ravel())


def test_weighted_sensed_dictionary_matches_matrix_and_real_least_squares():
    rng = np.random.default_rng(0)
    A = draw_complex_normal(rng, 5, 8)
    D = draw_complex_normal(rng, 11, 8)
    row_weights = rng.random(5)
    operator = WeightedOperator(
        SensedDictionary(convert_to_operator(A), convert_to_operator(D)),
        row_weights,
        is_real=True,
    )
    matrix = row_weights[:, None] * (A @ D.T)
    X = draw_complex_normal(rng, 1, 5)
    assert_allclose(operator.toarray(), matrix)
    expected = (
        np.linalg.pinv(np.vstack([matrix.real, matrix.imag])) @ np.c_[X.real, X.imag].T
    )
    assert_allclose(operator.ridge(X, 0.0), expected.T, atol=1e-8)


@pytest.mark.parametrize(
    ("make_invalid_call", "message"),
    [
        (lambda: SamplingOperator([3, 0, 5]), "no indices"),
        (lambda: SamplingOperator(np.zeros(4)), "at least one"),
        (lambda: FourierOperator(np.ones((4, 5)), np.ones((4, 5, 2))), "coils first"),
        (lambda: HadamardOperator(8, [1, 1]), "distinct"),
        (lambda: HadamardOperator(8, [8]), "0 to 7"),
        (lambda: ConvolutionOperator(np.ones((5, 5)), (4, 9)), "kernel must"),
        (lambda: BlockOperator(np.ones((16, 4)), (8, 8), (4, 4)), "block_shape must"),
        (lambda: DCTOperator((2, 2, 2, 2)), "axes"),
        (lambda: DCTOperator((4, 6)).apply(np.ones((1, 6, 4))), r"\(n_samples, 4, 6\)"),
        (lambda: radial_mask(8), "2 axes"),
        (lambda: ConvolutionOperator(np.zeros((3, 3)), (8, 8)), "kernel .* only zeros"),
        (lambda: BlockOperator(np.zeros((2, 4)), (8, 8), 2), "matrix .* only zeros"),
        (lambda: HadamardOperator(8, [1], gains=np.zeros(8)), "gains .* only zeros"),
        (lambda: FourierOperator(np.ones(4), np.zeros((2, 4))), "coil_maps .* only zeros"),
    ],
)
def test_invalid_parameter_raises_descriptive_error(make_invalid_call, message):
    with pytest.raises(ValueError, match=message):
        make_invalid_call()


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.5, 0.75])
def test_fourier_operator_warns_only_for_fftshifted_mask(rate):
    calibrated_lines = np.random.default_rng(0).random(320) < rate / 2
    calibrated_lines[np.arange(-12, 13)] = True
    for mask in [
        radial_mask((32, 32), rate),
        line_mask((64, 64), rate, random_state=0),
        np.tile(calibrated_lines, (8, 1)),
        *(
            variable_density_mask(shape, rate, random_state=0)
            for shape in [256, (16, 16), (63, 81), (32, 32, 8)]
        ),
    ]:
        FourierOperator(mask)  # warnings are errors
        with pytest.warns(UserWarning, match="ifftshift"):
            FourierOperator(np.fft.fftshift(mask))


@pytest.mark.filterwarnings("error")
def test_uniform_masks_do_not_warn():
    rng = np.random.default_rng(0)
    for rate in np.linspace(0.1, 1, 25):
        FourierOperator(rng.random(256) < rate)
        FourierOperator(rng.random((32, 32)) < rate)
        FourierOperator(np.tile(rng.random(64) < rate, (64, 1)))
    for step in range(2, 9):
        FourierOperator(np.tile(np.arange(64) % step == 0, (64, 1)))


@pytest.mark.parametrize("shape", [(12,), (8, 6), (4, 6, 2)])
def test_wrong_input_shapes_raise(shape):
    extra_operators = (
        WaveletOperator(shape, "db2", 1),
        convert_to_operator(np.ones((5, np.prod(shape)))),
    )
    for A in [*(A for A, _ in generate_operator_cases(shape)), *extra_operators]:
        m, n = A.shape
        for apply, name, width in [
            (A.apply, "signals", n),
            (A.apply_adjoint, "X", m),
            (partial(A.ridge, penalty=0.1), "X", m),
        ]:
            expected = rf"{name} must have shape \(n_samples, {width}\)"
            for wrong_shape in (2, width + 1), (1, 2 * width), (2, width - 1):
                with pytest.raises(ValueError, match=expected):
                    apply(np.ones(wrong_shape))
            with pytest.raises(ValueError, match=rf"{expected}.*{name}\[None\]"):
                apply(np.ones(width))
        with pytest.raises(ValueError, match=r"signals\[None\]"):
            A.apply(np.ones(A.signal_shape))
        with pytest.raises(ValueError, match=r"penalty .* \(2, 1\); got shape \(2,\)"):
            A.ridge(np.ones((2, m)), np.ones(2))


def test_adjoint_accepts_unflattened_measurements():
    rng = np.random.default_rng(0)
    for A, apply_reference in generate_operator_cases((8, 6)):
        measurements = np.array(apply_reference(draw_complex_normal(rng, 8, 6)))
        expected = A.apply_adjoint(measurements.reshape(1, -1))
        assert_allclose(A.apply_adjoint(measurements[None]), expected)


@pytest.mark.parametrize("wavelet", ["haar", "sym20", "coif5", "dmey", "bior4.4"])
def test_wavelet_is_tight_only_if_apply_inverts_the_adjoint(wavelet):
    W = WaveletOperator(256, wavelet)
    codes = np.random.default_rng(0).normal(size=(1, 256))
    error = np.abs(W.apply(W.apply_adjoint(codes)) - codes).max()
    assert W.is_tight == (error < 1e-6) == (wavelet not in ("dmey", "bior4.4"))


def test_device_products_use_full_precision_without_host_synchronisation():
    jax = pytest.importorskip("jax")
    product_count = 0
    for A, _ in generate_operator_cases((8, 6)):
        if not A.is_portable:
            continue
        device_operator = A._move_to_module(jax.numpy)
        signals = np.random.default_rng(0).normal(size=(2, 48)).astype("f")
        X = A.apply(signals)
        # Tracing raises if Python reads an array value, which would synchronise the device.
        jax.make_jaxpr(partial(device_operator.ridge, penalty=0.1, max_iter=2))(X)
        for apply, rows in (
            (device_operator.apply, signals),
            (device_operator.apply_adjoint, X),
        ):
            for equation in jax.make_jaxpr(apply)(rows).eqns:
                if equation.primitive.name == "dot_general":
                    assert set(equation.params["precision"]) == {jax.lax.Precision.HIGHEST}
                    product_count += 1
    assert product_count >= 6


def test_device_ridge_is_unchanged_by_iterations_past_convergence():
    jnp = pytest.importorskip("jax.numpy")
    A = HadamardOperator(4, [0, 1, 3], gains=[1, 2, 3, 4])
    X = np.array([[1, -2, 3], [0, 0, 0]], "f")
    result = A._move_to_module(jnp).ridge(jnp.asarray(X), 0.1, max_iter=30)
    assert_allclose(result, A.ridge(X.astype(float), 0.1), atol=1e-5)


@pytest.mark.parametrize("make_mask", [variable_density_mask, line_mask, radial_mask])
@pytest.mark.parametrize("rate", [0.1, 0.4, 1.0])
def test_mask_matches_sampling_rate_and_favours_low_frequencies(make_mask, rate):
    options = {} if make_mask is radial_mask else {"random_state": 0}
    mask = make_mask((60, 81), rate, **options)
    assert rate - 0.01 <= mask.mean() < rate + 0.025
    assert mask[0, 0]
    assert rate == 1 or mask[:4, :4].mean() > 2 * mask[20:40, 30:50].mean()
    assert make_mask is not line_mask or (mask == mask[:, :1]).all()


def test_hadamard_order_sorts_by_sign_changes_or_permutes_rows():
    patterns = linalg.hadamard(32).reshape(32, 4, 8)
    vertical_changes = (np.diff(patterns[:, :, 0]) != 0).sum(1)
    horizontal_changes = (np.diff(patterns[:, 0]) != 0).sum(1)
    sequency = vertical_changes + horizontal_changes
    region_counts = (vertical_changes + 1) * (horizontal_changes + 1)
    assert (np.diff(sequency[hadamard_order((4, 8))]) >= 0).all()
    assert (np.diff(region_counts[hadamard_order((4, 8), "cake")]) >= 0).all()
    for order in ("variable", "random"):
        rows = hadamard_order((4, 8), order, random_state=0)
        assert rows[0] == 0
        assert sorted(rows) == list(range(32)) != list(rows)


@pytest.mark.parametrize("kind", ["gaussian", "sparse_binary", "hadamard", "fourier"])
def test_sensor_avoids_dense_matrix_above_memory_limit(kind, monkeypatch):
    y = np.random.default_rng(0).normal(size=(2, 10, 12))
    dense = CompressiveSensor(kind, random_state=0).fit(y).components_
    monkeypatch.setattr("skcsen.sensing._sensor.MAX_MODEL_BYTES", 100)
    sensor = CompressiveSensor(kind, random_state=0).fit(y)
    components = sensor.components_
    matrix = components.toarray()
    assert sparse.issparse(components) or components.signal_shape == (10, 12)
    assert_allclose(sensor.transform(y), y.reshape(2, -1) @ matrix.T)
    assert_allclose(np.linalg.norm(matrix, axis=0), 1)
    if kind in ("hadamard", "fourier"):
        assert_allclose(matrix, dense, atol=1e-12)


def test_dictionaries_are_operators_above_memory_limit():
    assert isinstance(skcsen.dct_dictionary((128, 128)), DCTOperator)
    assert skcsen.wavelet_dictionary((256, 256), "db4", 3).level == 3
