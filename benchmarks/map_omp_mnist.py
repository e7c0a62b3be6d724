"""PSNR of MAP-OMP on MNIST by prior and measurement rate: Polania and Barner's Figure 8."""

import argparse

import matplotlib.pyplot as plt
from common import (
    load_mnist_prior,
    make_mnist_problem,
    print_header,
    print_row,
    save_figure,
)

from skcsen import LassoRecovery, MapOMPRecovery, OMPRecovery
from skcsen.metrics import oracle_estimate, psnr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--rates", type=float, nargs="+", default=[0.1, 0.15, 0.17, 0.2, 0.25, 0.3, 0.35, 0.41]
)
parser.add_argument("--rows", type=int, default=1000)
args = parser.parse_args()

priors = {
    name: load_mnist_prior(name) for name in ("RBM", "DBN", "Boltzmann", "independent")
}
solver_names = [*priors, "OMP", "BPDN", "oracle"]
psnr_table = []
print_header("rate", *solver_names, "RBM, paper's variant")
for rate in args.rates:
    A, training_data, (X, y) = make_mnist_problem(rate, args.rows)
    solvers = [MapOMPRecovery(A, prior=prior) for prior in priors.values()]
    solvers += [OMPRecovery(A, noise_variance=1.2), LassoRecovery(A, noise_variance=1.2)]
    estimates = [solver.fit(*training_data).predict(X) for solver in solvers]
    variances = solvers[0].coef_variances_
    estimates.append(oracle_estimate(X, y, A, noise_variance=1.2, coef_variance=variances))
    psnr_table.append([psnr(y, estimate, peak=255) for estimate in estimates])
    paper_variant_cell = ""
    if rate in (0.25, 0.35):
        # variant="paper" is 50 times slower, so it is evaluated on every tenth row.
        solver = MapOMPRecovery(A, prior=priors["RBM"], variant="paper").fit(*training_data)
        paper_variant_cell = f"{psnr(y[::10], solver.predict(X[::10]), peak=255):.1f}"
    print_row(str(rate), *(f"{score:.1f}" for score in psnr_table[-1]), paper_variant_cell)

figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
ax.plot(args.rates, psnr_table, marker=".", label=solver_names)
ax.plot([0.35], [25], "k*", label="published: RBM, DBN")
ax.plot([0.41], [25], "kx", label="published: OMP, BPDN")
ax.set(xlabel="measurement rate", ylabel="mean PSNR (dB)", title="MAP-OMP on MNIST")
figure.legend(loc="outside right center")
save_figure(figure, "map_omp_mnist")
