"""A fast subset of ``benchmarks/defaults.py``."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from skcsen import SBLRecovery, VAMPRecovery

pytestmark = pytest.mark.broad

PROBLEMS = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/problems.py"))


@pytest.mark.parametrize(("cls", "trial_count"), [(VAMPRecovery, 40), (SBLRecovery, 40)])
def test_defaults_match_baselines_and_are_calibrated(cls, trial_count):
    run_trial = PROBLEMS["run_trial"]
    draw_problem = PROBLEMS["draw_problem"]
    trials = [run_trial(cls, draw_problem(3, index)) for index in range(trial_count)]
    snr_deficits, *counts = np.array([trial[1:] for trial in trials]).T
    totals = np.sum(counts, axis=1)
    n_failed, n_overconfident, n_active, n_covered, n_confident, n_correct = totals
    assert snr_deficits.max() < 2
    assert snr_deficits.mean() < -1
    assert n_overconfident <= n_failed / 20
    assert 0.85 <= n_covered / n_active <= 0.95
    assert n_correct >= 0.98 * n_confident > 0
