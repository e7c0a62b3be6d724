"""Small fitted models of every estimator class, with their reference outputs.

Run this file once for each new format, to write its models to ``saved``. It uses the
public API only, so a checkout of an earlier release can run it too.
"""

import inspect
import re
import sys
import warnings
import zipfile
from pathlib import Path

import joblib
import numpy as np
from discovery import ESTIMATORS, get_fit_arguments, make_estimator
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV

import skcsen
from skcsen.datasets import make_block_sparse

SAVED_DIRECTORY = Path(__file__).parent / "saved"
METHODS = (
    *("predict", "predict_proba", "predict_support", "transform"),
    *("decision_function", "score_samples"),
)


def compute_outputs(model, data):
    """Return each public method's output for `data`, and each documented attribute."""
    rows = data[0]
    outputs = {name: getattr(model, name)(rows) for name in METHODS if hasattr(model, name)}
    if "predict" in outputs and "return_std" in inspect.signature(model.predict).parameters:
        outputs["deviations"] = model.predict(rows, return_std=True)[1]
    if hasattr(model, "score"):
        outputs["score"] = model.score(*data)
    if hasattr(model, "inverse_transform"):
        outputs["inverse_transform"] = model.inverse_transform(outputs["transform"])
    if hasattr(model, "denoise"):
        outputs["denoise"] = np.array(model.denoise(rows, 0.1))
    if hasattr(model, "sample"):
        outputs["sample"] = model.sample(3)
    if hasattr(model, "make_messages"):
        outputs["conditionals"] = np.array(model.make_conditionals()(rows != 0))
        outputs["messages"] = model.make_messages(float)(rows, None)[0]
    if hasattr(model, "get_feature_names_out") and not hasattr(model, "steps"):
        outputs["names"] = model.get_feature_names_out().astype(str)
    documented_names = re.findall(r"^(\w+_) : ", inspect.getdoc(model), re.MULTILINE)
    for name in ["n_features_in_", *documented_names]:
        value = getattr(model, name, None)
        if isinstance(value, dict | list):
            parts = value.values() if isinstance(value, dict) else value
            value = np.concatenate([np.ravel(part) for part in parts])
        if isinstance(value, np.ndarray | np.number | int | float | str):
            outputs[name] = value
    return outputs


def generate_problems():
    """Yield a name, an estimator, and the data to fit it on."""
    rng = np.random.default_rng(0)

    def measure(A, y, noise_std=0.02):
        return y @ A.T + rng.normal(0, noise_std, (len(y), len(A))), y

    def make_bumps(n_rows, n_features, bump_count=1):
        centers = rng.uniform(0, n_features, (bump_count, n_rows, 1))
        return np.maximum(3 - np.abs(np.arange(n_features) - centers), 0).sum(axis=0)

    def make_random_walks(n_rows, n_features):
        return rng.normal(size=(n_rows, n_features)).cumsum(axis=1)

    y = make_block_sparse(70, 16, n_blocks=1, block_length=3, random_state=0)
    # Columns of unequal norm, to detect column gains that are not restored on loading.
    A = rng.normal(size=(8, 16)) * rng.uniform(0.7, 1.4, 16) * 3
    C = A + 3j * rng.normal(size=A.shape)
    dct = 2 * skcsen.dct_dictionary(16)
    phases = np.exp(2j * np.pi * rng.random(y.shape))
    for cls in ESTIMATORS:
        name = cls.__name__
        model = make_estimator(cls, A)
        yield name, model, get_fit_arguments(model, *measure(A, y))
        if hasattr(model, "sensing_matrix"):
            yield f"{name}, complex", make_estimator(cls, C), measure(C, y * phases)
            yield f"{name}, complex matrix", make_estimator(cls, C), measure(C, y)
            if hasattr(model, "dictionary"):
                yield (
                    f"{name}, DCT",
                    make_estimator(cls, A, dictionary=dct),
                    measure(A, y @ dct),
                )

    def make_support_pipeline(proxy=None):
        proxy = proxy or make_estimator(skcsen.ProxyTransformer, n_components=3)
        return skcsen.Pipeline([proxy, make_estimator(skcsen.CSENSupportEstimator)])

    rbm = FrozenEstimator(make_estimator(skcsen.RBMSupportPrior).fit(y))
    grid = {"n_nonzero_coefs": [1, 3]}
    scorer = skcsen.metrics.support_f1_scorer
    for name, model in {
        "pipeline": make_support_pipeline(),
        "linear pipeline": make_support_pipeline(
            skcsen.ProxyTransformer(A, method="lmmse")
        ),
        "aided lasso": skcsen.LassoRecovery(A, prior=make_support_pipeline()),
        "group lasso": skcsen.LassoRecovery(A, groups=4, weights=np.arange(1, 17)),
        "frozen prior": skcsen.LassoRecovery(A, prior=rbm, positive=True),
        "estimated matrix": skcsen.OMPRecovery(),
        "learned dictionary": skcsen.OMPRecovery(A, make_estimator(skcsen.KSVD)),
        "search": GridSearchCV(skcsen.OMPRecovery(A), grid, scoring=scorer, cv=2),
    }.items():
        yield name, model, measure(A, y)
    yield "sparse coding", skcsen.OMPRecovery(dictionary=dct), (y @ dct, y @ dct)
    yield (
        "noisy sensor",
        make_estimator(skcsen.CompressiveSensor, kind="fourier", snr=20),
        (y,),
    )
    if skcsen.__version__ == "0.1.0":
        return

    classifier_pipeline = skcsen.Pipeline(
        [skcsen.ProxyTransformer(), make_estimator(skcsen.CSENClassifier)]
    )
    yield "classifier pipeline", classifier_pipeline, (y @ A.T, np.arange(len(y)) % 3)
    if hasattr(skcsen, "SBLRecovery"):
        rbm = make_estimator(skcsen.RBMSupportPrior)
        vamp_proxy = make_estimator(skcsen.ProxyTransformer, A, method="passing", prior=rbm)
        yield "passing proxy", vamp_proxy, measure(A, y)
        X, signals = measure(A, y)
        X[:, 0] += rng.normal(size=len(X)) + 5
        network = make_estimator(skcsen.NetworkPrior, max_iter=150)
        yield "network prior", skcsen.VAMPRecovery(A, prior=network), measure(A, y)
        images = np.minimum(make_bumps(70, 20, 2), 2).reshape(-1, 4, 5)
        yield (
            "network of images",
            make_estimator(skcsen.NetworkPrior, max_iter=20),
            (images,),
        )
        fourier_operator = skcsen.FourierOperator(images[0] < 1, np.exp([1j * images[1]]))
        total_variation_solver = skcsen.PlugAndPlayRecovery(
            fourier_operator, prior=skcsen.TotalVariationPrior()
        )
        yield "operator", total_variation_solver, (fourier_operator.apply(images), images)
        yield "coloured noise", make_estimator(skcsen.VAMPRecovery, A), (X, signals)
    vamp = skcsen.VAMPRecovery
    map_omp = skcsen.MapOMPRecovery
    mixture = skcsen.MixtureRecovery
    # At this size, VAMP uses a scalar variance for all atoms.
    B = rng.normal(size=(36, 80))
    wide_signals = make_block_sparse(100, 80, random_state=0)
    dbn = make_estimator(skcsen.DBNSupportPrior)
    float32_data = [a.astype("f") for a in measure(A, y)]
    for name, model, data in [
        ("closed form", make_estimator(vamp, A), measure(A, make_random_walks(70, 16))),
        (
            "closed form, DCT",
            make_estimator(vamp, A, dictionary=dct),
            measure(A, make_random_walks(70, 16)),
        ),
        (
            "pooled",
            make_estimator(vamp, B, prior=make_estimator(skcsen.RBMSupportPrior)),
            measure(B, wide_signals),
        ),
        ("blind, pooled", make_estimator(vamp, B), measure(B, wide_signals)),
        ("blind, positive", make_estimator(vamp, A, positive=True), measure(A, np.abs(y))),
        ("blind MAP-OMP", map_omp(B, noise_variance=4e-4), measure(B, wide_signals)),
        ("single precision", make_estimator(vamp, A.astype("f")), float32_data),
        ("conditional prior", vamp(A, prior=make_support_pipeline()), measure(A, y)),
        ("rough", vamp(A, dct, prior=dbn), measure(A, make_random_walks(70, 16))),
        ("rough, complex matrix", map_omp(C, dct), measure(C, make_random_walks(70, 16))),
        (
            "paper",
            map_omp(A, dct, prior=dbn, variant="paper"),
            measure(A, make_random_walks(70, 16)),
        ),
        ("known variance", map_omp(A, coef_variance=2.0, n_nonzero_coefs=3), measure(A, y)),
        (
            "low rank",
            make_estimator(mixture, A, rank=4, n_components=2),
            measure(A, make_bumps(70, 16)),
        ),
        ("no matrix", make_estimator(mixture), measure(A, make_bumps(70, 16))),
    ]:
        yield name, model, data
    complex_matrix = B * np.exp(2j * np.pi * rng.random(B.shape))
    for name, matrix, D, bump_count, noise_std in [
        ("joined", B[:12, :24], None, 2, 0.2),
        ("joined, DCT", B[:12, :24], 2 * skcsen.dct_dictionary(24), 2, 0.3),
        ("joined, complex", complex_matrix, None, 5, 0.3),
        ("joined, pooled", B, None, 4, 0.5),
    ]:
        rng = np.random.default_rng(4)  # with this seed, 0.2.0 selects method="joined"
        y = make_bumps(106, matrix.shape[1], bump_count) * (
            1j if matrix is complex_matrix else 1
        )
        y = y if D is None else y @ D
        yield (
            name,
            make_estimator(vamp, matrix, dictionary=D),
            measure(matrix, y, noise_std),
        )


def generate_slow_problems():
    """Yield the problems that are too slow to fit in every test run."""
    rng = np.random.default_rng(0)
    offsets, amplitudes = rng.normal(size=(2, 26, 1, 1))
    y = offsets + amplitudes * (-1) ** np.indices((16, 16)).sum(axis=0)
    A = skcsen.BlockOperator(rng.normal(size=(16, 64)), (16, 16), 8)
    unrolled_solver = skcsen.PlugAndPlayRecovery(
        A, prior=skcsen.ImagePrior(), n_layers=2, n_training_steps=25, random_state=0
    )
    yield "layers", unrolled_solver, (A.apply(y), y)
    pulses = np.exp(-((np.arange(16) - rng.uniform(2, 14, (300, 1))) ** 2))
    yield "trained sensor", make_estimator(skcsen.LearnedSensor, max_iter=50), (pulses,)


def fit_models(*extra_problems):
    """Return a dict from case name to `(fitted model, test data, outputs)`."""
    cases = {}
    for name, model, data in [*generate_problems(), *extra_problems]:
        is_unsupervised = name.startswith("blind") or name == "sparse coding"
        fit_argument_count = 1 if is_unsupervised else 2
        with warnings.catch_warnings(action="ignore"):
            model.fit(*(array[6:] for array in data[:fit_argument_count]))
            test_data = [np.array(array[:6]) for array in data]
            cases[name] = model, test_data, compute_outputs(model, test_data)
    return cases


if __name__ == "__main__":
    import skops.io

    cases = fit_models(*generate_slow_problems())
    stem = SAVED_DIRECTORY / f"format{sys.argv[1]}"
    assert cases["layers"][0].is_unrolled_
    with stem.with_suffix(".joblib").open("xb") as file:
        joblib.dump(cases, file, compress=("xz", 9))
    with stem.with_suffix(".skops").open("xb") as file:
        models = {name: model for name, (model, *_) in cases.items()}
        skops.io.dump(models, file, compression=zipfile.ZIP_DEFLATED)
