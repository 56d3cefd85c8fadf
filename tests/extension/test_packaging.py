import json
import runpy
from pathlib import Path

import nbformat

import nbcuda
from nbcuda.report import MIME_TYPE
from nbcuda.views import display

EXTENSION = Path(__file__).parents[2] / "extension"


def test_the_python_and_npm_versions_are_equal():
    python = runpy.run_path(str(EXTENSION / "nbcuda_jupyterlab" / "__init__.py"))["__version__"]
    files = ["package.json", "package-lock.json"]
    npm = [json.loads((EXTENSION / name).read_text())["version"] for name in files]
    assert {python, *npm} == {nbcuda.__version__}


def test_the_lock_file_names_no_registry():
    packages = json.loads((EXTENSION / "package-lock.json").read_text())["packages"]
    assert [name for name, package in packages.items() if "resolved" in package] == []


def test_a_notebook_is_kept_for_every_version_of_the_saved_view():
    for version in range(1, display._VIEW_VERSION + 1):
        notebook = nbformat.read(Path(__file__).parent / "saved" / f"view-{version}.ipynb", 4)
        assert notebook.cells[1].outputs[1].metadata[MIME_TYPE]["version"] == version
