"""Accuracy and run time of whole-image recovery without training data: photographs, MRI.

These files are read from ``$SKCSEN_DATA``, because their sources state no licence:
``set11.npz`` and ``block_matrices.npz`` (Kulkarni and others, 2016) and ``brain.npz`` (Yang
and others, 2016) are from the repository jianzhangcs/ISTA-Net-PyTorch; ``brain_8coil.npz``
(Uecker and others, 2014) is from mikgroup/espirit-matlab-examples, with coil maps and a
mask by SigPy.
"""

import argparse
import resource

import numpy as np
from common import measure_min_seconds, measure_seconds, print_header, print_row, time_call

from skcsen import (
    BlockOperator,
    ConvolutionOperator,
    FourierOperator,
    HadamardOperator,
    LassoRecovery,
    PlugAndPlayRecovery,
    SamplingOperator,
    TotalVariationPrior,
    VAMPRecovery,
    WaveletOperator,
    line_mask,
    variable_density_mask,
)
from skcsen.datasets import fetch_bsd, get_data_home, make_dead_leaves
from skcsen.metrics import psnr, ssim


def load_archive(name):
    return np.load(get_data_home() / f"{name}.npz")


def recover_images(A, X, **params):
    return PlugAndPlayRecovery(A, **params).fit(X).predict(X)


def compute_psnr_and_ssim(y, y_pred):
    y_pred = y_pred.reshape(y.shape).clip(0, 1)
    return psnr(y, y_pred, peak=1), ssim(y, y_pred, peak=1)


def benchmark_set11():
    print_header("Set11 at", "PSNR", "SSIM")
    for rate in (10, 25):
        scores = []
        for image in load_archive("set11").values():
            padded = np.pad(image / 255, [(0, -length % 33) for length in image.shape])
            block_matrix = load_archive("block_matrices")[f"phi_{rate}"]
            A = BlockOperator(block_matrix, padded.shape, 33)
            estimate = recover_images(A, A.apply([padded])).reshape(padded.shape)
            cropped = estimate[*map(slice, image.shape)]
            scores.append(compute_psnr_and_ssim(image[None] / 255, cropped))
        print_row(f"{rate}%", *np.mean(scores, axis=0))


def benchmark_brain_mri():
    print_header("brain at", "zero-filled", "PSNR", "SSIM", "total variation's PSNR")
    y = load_archive("brain")["x_test"] / np.float32(255)
    for rate in (10, 20, 30):
        A = FourierOperator(load_archive("brain")[f"mask_{rate}"])
        X = A.apply(y)
        tv_estimate = recover_images(A, X, real=True, prior=TotalVariationPrior(), n_jobs=2)
        default_scores = compute_psnr_and_ssim(y, recover_images(A, X, real=True))
        zero_filled_psnr, _ = compute_psnr_and_ssim(y, A.apply_adjoint(X).real)
        tv_psnr, _ = compute_psnr_and_ssim(y, tv_estimate)
        print_row(f"{rate}%", zero_filled_psnr, *default_scores, tv_psnr)


def benchmark_multicoil_mri():
    from sigpy.mri.app import TotalVariationRecon

    archive = load_archive("brain_8coil")
    kspace = archive["kspace"]
    coil_maps = archive["coil_maps"]
    mask = archive["mask"]
    coil_images = np.fft.ifft2(kspace, norm="ortho")
    reference = np.abs(np.sum(coil_maps.conj() * coil_images, axis=0))
    peak = reference.max()
    A = FourierOperator(mask, coil_maps)
    X = kspace[:, mask > 0].reshape(1, -1)
    # SigPy uses a centred FFT, so both k-space and the coil maps are shifted.
    shifted_kspace = np.fft.fftshift(kspace * mask, (1, 2))
    shifted_maps = np.fft.fftshift(coil_maps, (1, 2))
    estimates = {}

    def run_skcsen():
        estimates["skcsen"] = recover_images(A, X)

    def run_sigpy(penalty):
        solver = TotalVariationRecon(
            shifted_kspace, shifted_maps, penalty * peak, max_iter=200, show_pbar=False
        )
        estimates[penalty] = np.fft.ifftshift(solver.run())

    def compute_psnr(key):
        return psnr([reference], np.abs(estimates[key]).reshape(1, -1))

    penalties = (3e-4, 1e-3, 3e-3)
    for penalty in penalties:
        run_sigpy(penalty)
    best_penalty = max(penalties, key=compute_psnr)
    skcsen_seconds, sigpy_seconds = measure_min_seconds(
        run_skcsen, lambda: run_sigpy(best_penalty), repeats=1
    )
    print_header("eight coils", "PSNR", "seconds")
    print_row("skcsen", compute_psnr("skcsen"), skcsen_seconds)
    sigpy_label = f"SigPy's total variation, penalty {best_penalty} of the peak"
    print_row(sigpy_label, compute_psnr(best_penalty), sigpy_seconds)


def benchmark_wavelet_lasso():
    import pylops

    y = load_archive("brain")["x_test"][:1] / 255
    mask = load_archive("brain")["mask_20"]
    A = FourierOperator(mask)
    W = WaveletOperator((256, 256), "db4", 4)
    X = A.apply(y)
    fista = pylops.optimization.sparsity.fista
    transforms = pylops.signalprocessing
    operator = pylops.Restriction(mask.size, np.flatnonzero(mask), dtype=complex)
    operator @= transforms.FFT2D(mask.shape, engine="scipy", dtype=complex)
    operator @= transforms.DWT2D(mask.shape, wavelet="db4", level=4, dtype=complex).H

    def compare_solvers(alpha):
        fista_params = {"eps": 2 * alpha, "alpha": 1.0, "tol": 0}
        fista_objectives = []

        def compute_objective(codes):
            residual = X - A.apply(W.apply_adjoint(codes.reshape(1, -1)))
            return np.linalg.norm(residual) ** 2 / 2 + alpha * np.abs(codes).sum()

        def record_objective(codes):
            fista_objectives.append(compute_objective(codes))

        codes, seconds = time_call(LassoRecovery(A, W, alpha=alpha).fit_transform, X)
        fista(operator, X[0], niter=600, callback=record_objective, **fista_params)
        has_converged = np.array(fista_objectives) <= compute_objective(codes)
        n_steps = 1 + np.argmax([*has_converged, True])
        fista_seconds = measure_seconds(
            fista, operator, X[0], niter=n_steps, **fista_params
        )
        print_row(str(alpha), seconds, n_steps, fista_seconds, fista_seconds / seconds)

    print_header(
        "alpha", "skcsen, s", "FISTA's steps to that objective", "FISTA, s", "ratio"
    )
    for alpha in (1e-2, 1e-3):
        compare_solvers(alpha)


def benchmark_other_operators():
    y = fetch_bsd().test_images[50:56, 96:224, 176:304] / 255
    shape = (128, 128)
    rng = np.random.default_rng(0)
    taps = np.exp(-0.5 * (np.arange(-4, 5) / 1.3) ** 2)
    kernel = np.outer(taps, taps) / taps.sum() ** 2
    signs = rng.choice([-1, 1], shape)
    sampling = SamplingOperator(rng.random(shape) < 0.2)
    hadamard = HadamardOperator(shape, rng.permutation(128**2)[:4096], gains=signs)
    fourier = FourierOperator(line_mask(shape, random_state=0))
    blockwise = BlockOperator(rng.normal(0, 1 / 8, (16, 64)), shape, 8)
    print_header(
        "operator", "noise", "default", "noise given", "total variation", "wavelet VAMP"
    )
    for name, A, noise_std in [
        ("a fifth of the pixels", sampling, 0),
        ("scrambled, a quarter", hadamard, 0),
        ("lines of k-space, a quarter", fourier, 0.02),
        ("blur", ConvolutionOperator(kernel, shape, mode="constant"), 0.01),
        ("blur, every second pixel", ConvolutionOperator(kernel, shape, 2), 0.02),
        ("8x8 blocks, a quarter", blockwise, 0.03),
    ]:
        components = np.array([1, 1j] if A.dtype.kind == "c" else [1])
        X = A.apply(y)
        X += rng.normal(0, noise_std, (*X.shape, len(components))) @ components
        estimates = [
            recover_images(A, X, real=True),
            recover_images(A, X, real=True, noise_variance=len(components) * noise_std**2),
            recover_images(A, X, real=True, prior=TotalVariationPrior()),
            VAMPRecovery(A, WaveletOperator(shape, "db4"), real=True).fit(X).predict(X),
        ]
        psnrs = [compute_psnr_and_ssim(y, estimate)[0] for estimate in estimates]
        print_row(name, str(noise_std), *(f"{value:.1f}" for value in psnrs))


def benchmark_image_sizes():
    print_header("side", "seconds", "per megapixel", "peak GB so far")
    for size in (256, 512, 1024):
        y = np.tile(make_dead_leaves(1, 256, random_state=0), (size // 256,) * 2)
        A = FourierOperator(variable_density_mask((size, size), random_state=0))
        recover_images(A, A.apply(y), real=True, max_iter=1)
        seconds = measure_seconds(recover_images, A, A.apply(y), real=True)
        peak_memory_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print_row(size, seconds, seconds / size**2 * 2**20, peak_memory_gb)


BENCHMARKS = {
    "sizes": benchmark_image_sizes,
    "set11": benchmark_set11,
    "brain": benchmark_brain_mri,
    "coils": benchmark_multicoil_mri,
    "lasso": benchmark_wavelet_lasso,
    "others": benchmark_other_operators,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", default=list(BENCHMARKS), choices=BENCHMARKS)
for part in parser.parse_args().parts:
    BENCHMARKS[part]()
