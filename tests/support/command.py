"""Running the ``nbcuda`` command."""

import subprocess
import sys
import textwrap

NBCUDA = [sys.executable, "-m", "nbcuda"]


def nbcuda(*arguments, **options):
    command = [*NBCUDA, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def script(folder, source, name="train.py"):
    (folder / name).write_text(textwrap.dedent(source), encoding="utf-8")
    return folder / name
