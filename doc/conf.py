"""Sphinx configuration for the manual."""

import skcsen

project = "skcsen"
release = skcsen.__version__
author = "The skcsen developers"
project_copyright = author
extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build", "_templates"]
templates_path = ["_templates"]
html_theme = "furo"
html_title = f"skcsen {release}"
myst_heading_anchors = 3
autodoc_typehints = "none"
numpydoc_show_class_members = False
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "abort_on_example_error": True,
    "download_all_examples": False,
    "write_computation_times": False,
}


def skip_metadata_routing_methods(app, object_type, name, member, skip, options):
    """Skip scikit-learn's metadata routing methods, which every estimator inherits."""
    return True if name.endswith("_request") or name == "get_metadata_routing" else None


def resolve_missing_reference(app, env, node, content_node):
    """Render the ``accuracy_score`` reference of inherited docstrings as plain text."""
    return content_node if node["reftarget"] == "accuracy_score" else None


def setup(app):
    """Register the event handlers."""
    app.connect("autodoc-skip-member", skip_metadata_routing_methods)
    app.connect("missing-reference", resolve_missing_reference)
