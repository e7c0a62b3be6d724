import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import skcsen

pytestmark = pytest.mark.broad

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("doc/*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    code_blocks = re.findall(
        r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL
    )
    assert code_blocks
    exec("\n".join(code_blocks), {"__name__": "example"})


def test_api_page_lists_every_public_name():
    documented_names = (ROOT / "doc/api.rst").read_text(encoding="utf-8").split()
    modules = skcsen, skcsen.datasets, skcsen.metrics, skcsen.plotting
    names = {name for module in modules for name in module.__all__}
    missing = {
        name for name in names - set(documented_names) if not name.endswith("_scorer")
    }
    assert missing == {"datasets", "metrics", "operators", "plotting"}
