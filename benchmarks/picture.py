"""Plot the README's figure: MNIST digits recovered from 39 measurements each."""

from common import load_mnist_prior, make_mnist_problem, save_figure

from skcsen import LassoRecovery, VAMPRecovery
from skcsen.plotting import ReconstructionDisplay

A, training_data, (X, y) = make_mnist_problem(0.05, n_test=10)
solvers = {
    "lasso": LassoRecovery(A, alpha=0, positive=True).fit(*training_data),
    "skcsen": VAMPRecovery(A, prior=load_mnist_prior("network")).fit(*training_data),
}
display = ReconstructionDisplay.from_estimator(solvers, X, y, grid_shape=(28, 28))
save_figure(display.figure_, "digits")
