"""Table I of Polania and Barner: supports sampled from a known RBM and a known DBN."""

import argparse

import numpy as np
from common import add_noise, make_gaussian_matrix, print_header, print_row
from sklearn.frozen import FrozenEstimator

from skcsen import (
    DBNSupportPrior,
    MapOMPRecovery,
    OMPRecovery,
    RBMSupportPrior,
    VAMPRecovery,
)
from skcsen.metrics import oracle_estimate, reconstruction_snr

N_FEATURES = 256
#: SNR in dB of (RBM, DBN, OMP), keyed by the generating prior and the noise variance.
PUBLISHED_SNR = {
    "RBM": {0.5: (31.2, 30.9, 28.7), 1: (28.5, 28.2, 24.6), 2: (27.0, 26.8, 20.7)},
    "DBN": {0.5: (29.7, 29.8, 27.7), 1: (27.5, 27.6, 24.8), 2: (26.6, 26.7, 22.1)},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--train", type=int, default=45_000)
parser.add_argument("--test", type=int, default=2000)
args = parser.parse_args()

rng = np.random.default_rng(0)
weights = list(rng.uniform(-1, 1, (2, N_FEATURES, N_FEATURES)))
hidden_biases = list(rng.uniform(-1, 1, (2, N_FEATURES)))
rbm = RBMSupportPrior.from_parameters(
    weights[0], np.full(N_FEATURES, -14), hidden_biases[0], random_state=0
)
true_priors = [("RBM", rbm)]
# The paper's visible bias of -6.5 gives 50 non-zeros per row; -10.5 gives its table's 21.
for visible_bias in (-10.5, -6.5):
    biases = [np.full(N_FEATURES, visible_bias), *hidden_biases]
    dbn = DBNSupportPrior.from_parameters(weights, biases, random_state=0)
    true_priors.append(("DBN", dbn))
coef_stds = rng.uniform(10, 50, N_FEATURES)
A = make_gaussian_matrix(0.4, N_FEATURES)

print_header(
    "data",
    "non-zeros",
    "noise",
    "RBM",
    "DBN",
    "paper's variant",
    "OMP",
    "posterior mean",
    "oracle",
    "published",
)
for name, true_prior in true_priors:
    masks = true_prior.sample(args.train + args.test)
    signals = (masks * coef_stds * rng.standard_normal(masks.shape)).astype(np.float32)
    y_train, y_test = np.split(signals, [args.train])
    # The generating model uses its true parameters; the other model is fitted to y_train.
    other_prior = DBNSupportPrior() if name == "RBM" else RBMSupportPrior()
    fitted_prior = FrozenEstimator(other_prior.set_params(random_state=0).fit(y_train))
    priors = {"RBM": fitted_prior, "DBN": fitted_prior, name: FrozenEstimator(true_prior)}
    for noise_variance, published in PUBLISHED_SNR[name].items():
        X_train = add_noise(y_train @ A.T, noise_variance)
        X_test = add_noise(y_test @ A.T, noise_variance, seed=2)
        solvers = [
            MapOMPRecovery(A, prior=priors["RBM"]),
            MapOMPRecovery(A, prior=priors["DBN"]),
            MapOMPRecovery(A, prior=priors[name], variant="paper"),
            OMPRecovery(A),
            VAMPRecovery(A, prior=priors[name]),
        ]
        estimates = []
        for solver in solvers:
            solver.set_params(noise_variance=noise_variance)
            estimates.append(solver.fit(X_train, y_train).predict(X_test))
        oracle = oracle_estimate(
            X_test, y_test, A, noise_variance=noise_variance, coef_variance=coef_stds**2
        )
        estimates.append(oracle)
        print_row(
            name,
            f"{masks.sum(axis=1).mean():.0f}",
            str(noise_variance),
            *(f"{reconstruction_snr(y_test, estimate):.1f}" for estimate in estimates),
            " / ".join(map(str, published)),
        )
