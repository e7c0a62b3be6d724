"""Write the figures of the manual's pages on operators, imaging, training and radio.

All data is synthetic. Run ``python scripts/make_application_figures.py``; the PNG files are
written to ``doc/images``.
"""

import io
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

import skcsen
from skcsen.datasets import make_array_snapshots, make_dead_leaves
from skcsen.metrics import psnr

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "doc" / "images"
PALETTE_SIZE = 64


def save_figure(figure, file_name):
    """Write ``figure`` as a PNG of ``PALETTE_SIZE`` colours, to keep the file small."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    plt.close(figure)
    image = Image.open(buffer).convert("RGB")
    image = image.quantize(PALETTE_SIZE, method=Image.Quantize.MAXCOVERAGE)
    image.save(OUTPUT_DIRECTORY / file_name, optimize=True)


def plot_images(images_by_title):
    """Return a figure with one panel for each greyscale image, whose range is [0, 1]."""
    figure, axes = plt.subplots(
        ncols=len(images_by_title), figsize=(7.5, 2.8), layout="constrained"
    )
    for ax, (title, image) in zip(axes, images_by_title.items(), strict=True):
        ax.imshow(image, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        ax.set(title=title, xticks=[], yticks=[])
    return figure


def plot_sampling_masks():
    shape = (128, 128)
    masks = {
        "variable_density_mask": skcsen.variable_density_mask(shape, 0.3, random_state=0),
        "line_mask": skcsen.line_mask(shape, 0.3, random_state=0),
        "radial_mask": skcsen.radial_mask(shape, 0.3),
    }
    return plot_images({name: np.fft.fftshift(mask) for name, mask in masks.items()})


def plot_image_reconstruction():
    images = make_dead_leaves(n_samples=1, image_shape=64, random_state=0)
    A = skcsen.FourierOperator(skcsen.radial_mask((64, 64), rate=0.3))
    X = A.apply(images)
    estimates = {
        "zero-filled": A.apply_adjoint(X).real,
        "plug-and-play": skcsen.PlugAndPlayRecovery(A, real=True).fit(X).predict(X),
    }
    panels = {"original": images[0]}
    for name, estimate in estimates.items():
        psnr_db = psnr(images, estimate, peak=1)
        panels[f"{name}: {psnr_db:.1f} dB"] = estimate.reshape(64, 64)
    return plot_images(panels)


def plot_point_sensors():
    centres = np.random.default_rng(0).uniform(4, 28, size=(300, 1))
    pulses = np.exp(-((np.arange(32) - centres) ** 2) / 9)
    sensor = skcsen.CompressiveSensor("pixels", n_measurements=5, forbidden=[15, 16])
    indices = sensor.fit(pulses).indices_
    figure, ax = plt.subplots(figsize=(7.5, 2.8), layout="constrained")
    pulse_lines = ax.plot(pulses[:12].T, color="0.7", linewidth=1)
    pulse_lines[0].set_label("training signals")
    ax.axvspan(14.5, 16.5, color="C3", alpha=0.2, label="forbidden")
    ax.vlines(indices, 0, 1.05, color="C0", label="selected")
    for rank, index in enumerate(indices, start=1):
        ax.text(index, 1.07, str(rank), color="C0", horizontalalignment="center")
    ax.set(xlabel="sample index", ylabel="amplitude", ylim=(0, 1.2))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def plot_direction_spectrum():
    source_angles = [-20.3, 10.4, 15.2]
    X, _ = make_array_snapshots(1, angles=source_angles, positions=16, random_state=0)
    angle_grid = np.arange(-90, 91)
    dictionary = skcsen.steering_dictionary(16, angle_grid)
    sbl_spectrum = skcsen.SBLRecovery(dictionary=dictionary).fit(X).predict_power(X)[0]
    peak_angles, peak_powers = skcsen.spectrum_peaks(sbl_spectrum, angle_grid, n_peaks=3)
    beamformer_spectrum = np.mean(np.abs(X[0] @ dictionary.conj().T / 16) ** 2, axis=0)
    figure, ax = plt.subplots(figsize=(7.5, 2.8), layout="constrained")
    ax.vlines(source_angles, 0, 1.3, color="k", linestyle=":", label="sources")
    ax.plot(angle_grid, beamformer_spectrum, label="beamformer")
    ax.plot(angle_grid, sbl_spectrum, label="predict_power")
    ax.plot(peak_angles, peak_powers, "C1o", label="spectrum_peaks")
    ax.set(xlabel="angle (degrees)", ylabel="power", xlim=(-40, 40))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


if __name__ == "__main__":
    save_figure(plot_sampling_masks(), "sampling_masks.png")
    save_figure(plot_image_reconstruction(), "image_reconstruction.png")
    save_figure(plot_point_sensors(), "point_sensors.png")
    save_figure(plot_direction_spectrum(), "direction_spectrum.png")
