import tracemalloc

import numpy as np
import pytest
from discovery import make_estimator, parametrize_estimators
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import is_classifier
from sklearn.datasets import load_digits, make_classification
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Lasso
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler, normalize

from skcsen import (
    CoSaMPRecovery,
    CRCClassifier,
    CSENClassifier,
    LassoRecovery,
    Pipeline,
    ProxyTransformer,
    SRCClassifier,
)
from skcsen._networks.backend import ops
from skcsen._networks.losses import BlockLoss
from skcsen.classification._layout import compute_block_layout
from skcsen.datasets import fetch_yaleb
from skcsen.proxy._classes import select_atom_indices


@pytest.fixture(scope="module")
def digits():
    X, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(X))
    return [(X[rows], labels[rows]) for rows in (order[:300], order[300:800])]


def make_clusters(counts, seed=0, n_features=12):
    labels = np.repeat(np.arange(len(counts)), counts)
    centres = np.random.default_rng(0).normal(size=(len(counts), n_features))
    noise = np.random.default_rng(seed + 1).normal(0, 0.1, (len(labels), n_features))
    return centres[labels] + noise, labels


@pytest.mark.parametrize(
    ("counts", "expected_shape"), [([32] * 38, (16, 76)), ([8] * 200, (8, 200))]
)
def test_block_layout_shape_matches_paper(counts, expected_shape):
    assert (
        compute_block_layout(np.repeat(np.arange(len(counts)), counts))[0] == expected_shape
    )


@given(st.lists(st.integers(1, 60), min_size=1, max_size=12))
def test_block_layout_assigns_disjoint_blocks_to_classes(counts):
    classes = np.repeat(np.arange(len(counts)), counts)
    shape, cell_indices = compute_block_layout(classes)
    assert len(set(cell_indices)) == len(cell_indices)
    class_map = np.full(shape, -1)
    class_map.flat[cell_indices] = classes
    for label in range(len(counts)):
        rows, columns = np.nonzero(class_map == label)
        bounding_box = class_map[
            rows.min() : rows.max() + 1, columns.min() : columns.max() + 1
        ]
        assert set(bounding_box.flat) <= {label, -1}


def test_block_loss_pools_scores_by_class():
    scores = np.array([[1, 2, 99, 4], [0, 1, 99, -1]], "float32")
    targets = np.array([[0, 0.5], [1, 0.5]], "float32")
    losses = BlockLoss((0, 1, 2, 0), 2, False)(
        *map(ops.convert_to_tensor, (targets, scores))
    )
    expected = -np.log(softmax(0.5 * np.array([[5, 2], [-1, 1]]), axis=1)).diagonal()
    assert_allclose(ops.convert_to_numpy(losses), expected, rtol=1e-5)


def test_training_proxies_match_leave_one_out_kernel_ridge():
    X, labels = make_clusters([6, 5, 7])
    csen = CSENClassifier(max_iter=1, random_state=0, ridge=0.05).fit(X, labels)
    rows, proxies = csen._compute_training_proxies(X, labels, np.random.default_rng(0))
    atoms = csen.coder_.atoms
    for row, proxy in zip(rows, proxies, strict=True):
        train_mask = np.arange(len(X)) != row
        ridge = KernelRidge(alpha=0.05, kernel="rbf", gamma=csen.coder_.gamma)
        expected = ridge.fit(atoms[train_mask], np.eye(len(X))[train_mask]).predict(
            atoms[[row]]
        )
        assert_allclose(proxy, expected[0], atol=1e-9)


def test_csen_with_paper_configuration_uses_ridge_codes_and_classifies_digits(digits):
    (X, labels), test_data = digits
    model = CSENClassifier(
        kernel="linear",
        n_atoms_per_class=8,
        leave_one_out=False,
        architecture="csen1",
        max_iter=15,
        batch_size=5,
        random_state=0,
    ).fit(X, labels)
    assert model.grid_shape_ == (8, 10)
    D = normalize(X[model.atom_indices_])
    expected = np.linalg.solve(D @ D.T + 1e-5 * np.eye(80), D @ normalize(X).T).T
    assert_allclose(model.coder_.transform(X), expected, atol=1e-6)
    assert model.score(*test_data) > 0.6
    assert model.transform(X).min() >= 0
    with pytest.raises(ValueError, match="n_atoms_per_class"):
        model.set_params(n_atoms_per_class=None).fit(X, labels)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_csen_matches_its_pipeline_and_is_at_least_as_accurate_as_src(digits, dtype):
    (X, labels), test_data = digits
    X = X.astype(dtype)
    class_names = np.array(list("jihgfedcba"))
    test_data = test_data[0], class_names[test_data[1]]
    standalone = CSENClassifier(random_state=0).fit(X, class_names[labels])
    pipeline = Pipeline([ProxyTransformer(), CSENClassifier(random_state=0)]).fit(
        X, class_names[labels]
    )
    assert pipeline[-1].coder_ is None
    assert standalone.predict_proba(X).dtype == dtype
    with pytest.raises(ValueError, match="remove the ProxyTransformer"):
        CSENClassifier(ridge=1).fit(pipeline[0].transform(X), class_names[labels])
    assert_array_equal(
        class_names[labels][pipeline[0].atom_indices_], np.sort(class_names[labels])
    )
    assert pipeline.score(*test_data) == pytest.approx(
        standalone.score(*test_data), abs=0.005
    )
    baseline = SRCClassifier().fit(X, class_names[labels])
    assert standalone.score(*test_data) >= baseline.score(*test_data)


def test_csen_does_not_treat_square_input_as_proxies():
    X, labels = make_clusters([6, 6])
    for square_input in (X, X @ X.T, np.exp(-np.square(X[:, None] - X).sum(axis=2))):
        assert CSENClassifier(max_iter=1).fit(square_input, labels).coder_ is not None


@pytest.mark.parametrize(
    "scaler", [StandardScaler(), MinMaxScaler(), Normalizer()], ids=repr
)
def test_pipeline_accepts_scaler_only_before_proxy_transformer(digits, scaler):
    (X, labels), test_data = digits
    csen = CSENClassifier(max_iter=1, random_state=0)
    with pytest.raises(ValueError, match="before the ProxyTransformer"):
        Pipeline([ProxyTransformer(), scaler, csen]).fit(X, labels)
    assert (
        Pipeline([scaler, ProxyTransformer(), csen]).fit(X, labels).score(*test_data) > 0.9
    )


@parametrize_estimators(is_classifier)
def test_minority_class_recall_matches_nearest_neighbour(cls):
    X, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    recalls = []
    for _ in range(4):
        eights, threes = (rng.permutation(np.flatnonzero(labels == k)) for k in (8, 3))
        train_indices = np.r_[eights[:120], threes[:5]]
        test_indices_by_class = (eights[120:], threes[5:])
        for model in (make_estimator(cls), KNeighborsClassifier(1)):
            model.fit(X[train_indices], labels[train_indices])
            recalls.append(
                [model.score(X[rows], labels[rows]) for rows in test_indices_by_class]
            )
    mean_recalls = np.reshape(recalls, (-1, 2, 2)).mean(axis=0)
    (majority_recall, minority_recall), (_, baseline_minority_recall) = mean_recalls
    assert majority_recall > 0.95
    assert minority_recall > baseline_minority_recall - 0.02


@pytest.mark.parametrize("cls", [SRCClassifier, CRCClassifier])
def test_codes_reconstruct_input_from_unit_norm_atoms_with_imbalanced_classes(cls):
    X, labels = make_clusters([30, 3])
    assert_allclose(
        cls().fit(X, labels).transform(X) @ normalize(X), normalize(X), atol=0.02
    )


def test_csen_matches_crc_accuracy_on_small_subspace_dataset():
    rng = np.random.default_rng(0)
    labels = np.tile(np.arange(30), 27)
    bases = rng.normal(size=(30, 4, 120))
    X = np.einsum("ij,ijk->ik", rng.normal(size=(810, 4)), bases[labels])
    X += rng.normal(0, 1.5, X.shape)
    crc_accuracy, csen_accuracy = (
        make_estimator(cls).fit(X[:210], labels[:210]).score(X[210:], labels[210:])
        for cls in (CRCClassifier, CSENClassifier)
    )
    assert csen_accuracy > crc_accuracy - 0.01 > 0.5


def test_csen_matches_crc_accuracy_on_small_face_dataset(real_data):
    faces = real_data(fetch_yaleb)
    order = np.random.default_rng(0).permutation(len(faces.data))
    train_indices = order[select_atom_indices(faces.target[order], 7)]
    test_indices = np.setdiff1d(order, train_indices)
    crc_accuracy, csen_accuracy = (
        make_estimator(cls)
        .fit(faces.data[train_indices], faces.target[train_indices])
        .score(faces.data[test_indices], faces.target[test_indices])
        for cls in (CRCClassifier, CSENClassifier)
    )
    assert csen_accuracy > crc_accuracy - 0.01 > 0.8


def test_probabilities_are_calibrated_and_equal_softmax_of_pooled_scores():
    X, labels = make_classification(
        3600, 10, n_informative=6, n_classes=4, flip_y=0.05, random_state=0
    )
    csen = CSENClassifier(random_state=0).fit(X[:600], labels[:600])
    probabilities = csen.predict_proba(X[600:])
    is_correct = probabilities.argmax(axis=1) == labels[600:]
    confidence = probabilities.max(axis=1)
    for bin_indices in np.array_split(np.argsort(confidence), 3):
        assert confidence[bin_indices].mean() == pytest.approx(
            is_correct[bin_indices].mean(), abs=0.06
        )
    class_scores = csen.transform(X[600:]) @ np.eye(4)[labels[csen.atom_indices_]]
    assert_allclose(softmax(class_scores, axis=1), probabilities, atol=1e-6)


@parametrize_estimators(is_classifier)
@pytest.mark.parametrize(
    "counts",
    [[40, 1, 7, 3], [9, 9], [3] * 200, [1, 1, 1], [5]],
    ids=["unequal", "two", "200", "ones", "one"],
)
def test_classifier_handles_edge_case_class_counts(cls, counts):
    X, labels = make_clusters(counts)
    X_test, _ = make_clusters(counts, seed=1)
    if cls is CRCClassifier and len(counts) == 200:  # CRC needs n_features >= n_classes
        X, _ = make_clusters(counts, n_features=300)
        X_test, _ = make_clusters(counts, seed=1, n_features=300)
    names = np.array([f"person {k}" for k in labels])
    assert make_estimator(cls).fit(X, names).score(X_test, names) > 0.95


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=8))
def test_choose_atoms_caps_only_largest_classes(counts):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    atoms = select_atom_indices(labels)
    selected_counts = np.bincount(labels[atoms])
    assert len(set(atoms)) == len(atoms) <= 4096
    assert len(atoms) >= min(sum(counts), 4096 - len(counts))
    assert_array_equal(selected_counts, np.minimum(counts, selected_counts.max()))


@parametrize_estimators(is_classifier)
def test_peak_memory_is_subquadratic_in_n_samples(cls, monkeypatch):
    monkeypatch.setattr("skcsen.proxy._classes.MAX_ATOMS", 120)
    X, labels = make_clusters([25_000, 20_000, 5000])
    make_estimator(cls).fit(X[::20], labels[::20])  # JIT warm-up
    tracemalloc.start()
    assert make_estimator(cls).fit(X, labels).score(X[::50], labels[::50]) == 1
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 60e6


@pytest.mark.parametrize("rule", ["residual", "regularised"])
@pytest.mark.parametrize("cls", [SRCClassifier, CRCClassifier])
def test_decision_function_matches_reference_residuals(digits, cls, rule):
    (X, labels), (queries, _) = digits
    rows = select_atom_indices(labels, 5)  # balanced classes, as in the papers
    X = X[rows]
    labels = labels[rows]
    model = cls(rule=rule).fit(X[:50], labels[:50])
    D = normalize(X[:50])
    Q = normalize(queries[:5])
    if cls is SRCClassifier:
        lasso = Lasso(1e-3 / 64, fit_intercept=False, tol=1e-12, max_iter=10**6)
        codes = lasso.fit(D.T, Q.T).coef_
    else:
        codes = np.linalg.solve(D @ D.T + 1e-3 * np.eye(50), D @ Q.T).T
    assert_allclose(model.transform(queries[:5]), codes[:, model.atom_indices_], atol=1e-6)
    for label, scores in zip(
        model.classes_, model.decision_function(queries[:5]).T, strict=True
    ):
        class_codes = codes * (labels[:50] == label)
        divisor = (class_codes**2).sum(axis=1) + 1e-12 if rule == "regularised" else 1
        assert_allclose(
            -scores, ((Q - class_codes @ D) ** 2).sum(axis=1) / divisor, rtol=1e-4
        )


@pytest.mark.parametrize(
    "solver",
    [
        "omp",
        "group_lasso",
        CoSaMPRecovery(n_nonzero_coefs=5),
        LassoRecovery(alpha=0.01, positive=True),
    ],
)
def test_src_accepts_solver_names_and_instances(digits, solver):
    (X, labels), (queries, query_labels) = digits
    model = SRCClassifier(solver).fit(X[:150], labels[:150])
    assert model.score(queries[:60], query_labels[:60]) > 0.8


def test_csen_is_calibrated_on_few_high_dimensional_samples(real_data):
    faces = real_data(fetch_yaleb)
    rng = np.random.default_rng(0)
    train_indices = np.concatenate(
        [rng.choice(np.flatnonzero(faces.target == k), 6, False) for k in range(38)]
    )
    test_indices = np.setdiff1d(np.arange(len(faces.data)), train_indices)
    csen = CSENClassifier(max_iter=1, random_state=0).fit(
        faces.images[train_indices], faces.target[train_indices]
    )
    confidence = csen.predict_proba(faces.images[test_indices]).max(axis=1).mean()
    assert confidence == pytest.approx(
        csen.score(faces.images[test_indices], faces.target[test_indices]), abs=0.06
    )


@pytest.mark.parametrize(
    ("class_count", "atoms_per_class", "message"),
    [(2, 5000, "Set n_atoms_per_class below 5000"), (10_000, None, "fewer classes")],
)
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_too_many_atoms_raise_before_kernel_search(
    class_count, atoms_per_class, message, monkeypatch
):
    monkeypatch.delattr("skcsen.classification._csen.select_kernel_settings")
    X = np.random.default_rng(0).normal(size=(10_000, 3))
    classifier = CSENClassifier(n_atoms_per_class=atoms_per_class)
    with pytest.raises(MemoryError, match=f"gives 10000 atoms.*{message}"):
        classifier.fit(X, np.arange(10_000) % class_count)
