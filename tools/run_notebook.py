"""Run a notebook in a real kernel, print its reports, and write it as an HTML page."""

import argparse
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from traitlets.config import Config

from nbcuda.report import MIME_TYPE


class ThisInterpreter(AsyncKernelManager):
    """Starts the Python that runs this script, whatever kernels the machine has."""

    @property
    def kernel_spec(self) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, language="python")


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with its outputs. Only cells tagged ``raises-exception`` may fail."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # Over TCP, ipykernel would open the demo with a warning about encryption.
        sockets = Config(KernelManager={"transport": "ipc", "ip": str(Path(folder, "kernel"))})
        client = NotebookClient(
            notebook,
            kernel_manager_class=ThisInterpreter,
            config=sockets,
            timeout=300,
            store_widget_state=False,
        )
        client.execute(cwd=folder)
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("page", type=Path)
    arguments = parser.parse_args()

    notebook = execute(arguments.notebook)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # A page has no kernel for the widget; the summary above it says the same.
            cell.outputs = [each for each in cell.outputs if MIME_TYPE not in each.get("data", {})]
            if cell.source.startswith("%%cudacheck"):
                shown = [each.data for each in cell.outputs if each.output_type == "display_data"]
                print(*(data["text/plain"] for data in shown), sep="\n", end="\n\n")
    page, _ = HTMLExporter().from_notebook_node(notebook)
    arguments.page.parent.mkdir(parents=True, exist_ok=True)
    arguments.page.write_text(page, encoding="utf-8")
    print(f"wrote {arguments.page}")


if __name__ == "__main__":
    main()
