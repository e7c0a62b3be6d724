"""MAP-OMP on 8x8 patches and on a whole photograph: Polania and Barner's Figures 9-11."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from common import add_noise, load_bsd_patches, print_header, print_row
from sklearn.frozen import FrozenEstimator

import skcsen
from skcsen.datasets import fetch_bsd
from skcsen.metrics import psnr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rates", type=float, nargs="+", default=[0.1, 0.2, 0.3, 0.5])
parser.add_argument(
    "--matrices", type=int, default=3, help="number of matrices; they split the test set"
)
parser.add_argument("--only", choices=["Symlet 8", "K-SVD"])
parser.add_argument("--image", help="output path of the recovered photograph")
args = parser.parse_args()

train, test = load_bsd_patches()
ksvd = skcsen.KSVD(128, n_nonzero_coefs=10, random_state=0)
configurations = {
    "Symlet 8": ("gaussian", skcsen.wavelet_dictionary((8, 8))),
    "K-SVD": ("duarte", ksvd.fit(train).components_),
}
if args.only:
    configurations = {args.only: configurations[args.only]}
photograph = fetch_bsd().test_images[60]
panels = {"original": photograph}

solver_names = ["RBM", "DBN", "Boltzmann", "BPDN", "TS-BCS"]
print_header(
    "dictionary",
    "rate",
    *solver_names,
    "OMP, best sparsity",
    "RBM's codes alone",
    "mixture",
)
for name, (matrix_kind, D) in configurations.items():
    for rate in args.rates:
        priors = [
            skcsen.RBMSupportPrior(64, random_state=0),
            skcsen.DBNSupportPrior((32, 32), random_state=0),
            skcsen.BoltzmannSupportPrior(weight_decay=4.0, random_state=0),
        ]
        m = round(rate * 64)
        scores = []
        omp_scores = []
        for seed in range(args.matrices):
            sensor = skcsen.CompressiveSensor(
                matrix_kind,
                dictionary=D,
                n_measurements=m,
                noise_variance=1,
                random_state=seed,
            )
            A = sensor.fit(train).components_
            y = test[seed :: args.matrices]
            X_train = add_noise(train @ A.T, 1)
            X = sensor.transform(y)
            solvers = [skcsen.MapOMPRecovery(A, D, prior=prior) for prior in priors]
            solvers.append(skcsen.LassoRecovery(A, D, noise_variance=1))
            if matrix_kind == "gaussian":
                solvers.append(skcsen.TreeBCSRecovery(A, D, random_state=0))
            estimates = [solver.fit(X_train, train).predict(X) for solver in solvers]
            estimates.append(solvers[0].transform(X) @ D)
            mixture = skcsen.MixtureRecovery(A, n_components=20, random_state=0)
            estimates.append(mixture.fit(X_train[::4], train[::4]).predict(X))
            scores.append([psnr(y, estimate, peak=255) for estimate in estimates])
            omp_solvers = [
                skcsen.OMPRecovery(A, D, n_nonzero_coefs=k).fit(X) for k in range(1, m)
            ]
            omp_scores.append([psnr(y, omp.predict(X), peak=255) for omp in omp_solvers])
            # The priors model coefficients and are independent of A, so fit them once.
            priors = [FrozenEstimator(solver.prior_) for solver in solvers[:3]]
        *solver_cells, codes_cell, mixture_cell = (
            f"{score:.1f}" for score in np.mean(scores, axis=0)
        )
        if matrix_kind != "gaussian":
            solver_cells.append("")  # TS-BCS requires a wavelet dictionary.
        omp_psnr_by_sparsity = np.mean(omp_scores, axis=0)
        omp_cell = f"{omp_psnr_by_sparsity.max():.1f}"
        print_row(name, str(rate), *solver_cells, omp_cell, codes_cell, mixture_cell)
        if rate == 0.3:
            X = skcsen.sense_image(sensor, photograph)
            best_omp = omp_solvers[omp_psnr_by_sparsity.argmax()]
            for label, solver in [("OMP", best_omp), ("DBN", solvers[1])]:
                image = skcsen.recover_image(solver, X, photograph.shape)
                panels[f"{label}, {name}"] = image

print_header("photograph at rate 0.3", "PSNR")
figure, axes = plt.subplots(1, len(panels), figsize=(4 * len(panels), 3), squeeze=False)
for ax, (title, image) in zip(axes[0], panels.items(), strict=True):
    if image is not photograph:
        print_row(title, f"{psnr(photograph.ravel(), image.ravel(), peak=255):.1f}")
    ax.imshow(image, cmap="gray", vmin=0, vmax=255)
    ax.set(title=title, xticks=[], yticks=[])
if args.image:
    figure.savefig(args.image, bbox_inches="tight")
