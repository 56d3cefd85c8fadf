"""From the notebook to the worker: everything that a cell can reach."""

from __future__ import annotations

import ast
import socket
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING

from nbcuda.state import loading, modules, notebook, patches
from nbcuda.state.errors import Placeholder, StateError, summarize
from nbcuda.state.names import WORD, Usage, cell_usage, parse
from nbcuda.state.packer import Packer, cannot_copy
from nbcuda.state.parcel import Delivery, Parcel, Step
from nbcuda.state.set_order import order_warnings
from nbcuda.state.settings import Surroundings, apply_settings, capture_settings

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


@dataclass(frozen=True)
class _Preamble:
    surroundings: Surroundings
    settings: dict[str, bytes]
    cells: notebook.Cells
    compiler_flags: int
    identifiers: set[str]
    left_behind: dict[str, str]
    """Variables that get a placeholder, with its message."""
    string_hash: int
    order_warnings: list[str]
    """These apply only if the worker hashes strings differently."""


def pack_inputs(shell: InteractiveShell, cell: str, include: Sequence[str] = ()) -> Parcel:
    """Pack the variables that `cell` can reach, those in `include`, and the process's state."""
    for name in include:
        if name not in shell.user_ns:
            raise StateError(f"-i names `{name}`, which is not defined in the notebook")
    settings = capture_settings()
    tree = parse(notebook.to_python(shell, cell))
    refused: dict[str, str] = {}
    while True:
        collector = _Collector(shell, tree, include, refused)
        try:
            return collector.collect(settings)
        except _Refused as error:  # The pickle is broken off midway, so start again without it.
            refused[error.name] = error.what


class _Refused(Exception):
    def __init__(self, name: str, what: str) -> None:
        self.name, self.what = name, what


class _Collector:
    """Packs the variables that a cell uses, then those that their functions use, and so on."""

    def __init__(
        self,
        shell: InteractiveShell,
        tree: ast.Module,
        include: Sequence[str],
        refused: dict[str, str],
    ) -> None:
        self._shell, self._tree, self._include, self._refused = shell, tree, include, refused
        self._cell = cell_usage(tree)
        self._cells = notebook.Cells.of(shell)
        self._packer = Packer(shell, to_worker=True)
        self._required = deque([*include, *sorted(self._cell.reads)])
        self._optional: deque[str] = deque()
        self._done: set[str] = set()
        self._left_behind: dict[str, str] = {}
        self._identifiers: set[str] = set()
        self._computed = False
        self._want(self._cell, required=False)

    def collect(self, settings: dict[str, bytes]) -> Parcel:
        self._drain(self._required, required=True)
        variables = {name: self._shell.user_ns[name] for name in self._done}
        unordered = order_warnings(self._tree, self._packer.functions, variables)
        self._pack_calls(self._patches())
        while True:  # What the last round packed may name further variables and modules.
            self._drain(self._optional, required=False)
            self._pack_calls(self._imports())
            if not self._optional:
                break
        if self._computed:
            self._leave_the_rest_behind()
        preamble = _Preamble(
            Surroundings.capture(),
            settings,
            self._cells,
            self._shell.compile.flags,
            self._identifiers,
            self._left_behind,
            hash(__name__),
            unordered,
        )
        return self._packer.parcel(preamble)

    def _want(self, usage: Usage, required: bool) -> None:
        self._identifiers |= usage.identifiers
        self._computed |= usage.computed
        for name in sorted(usage.reads):
            is_read = required and name not in self._cell.writes
            (self._required if is_read else self._optional).append(name)
        self._mention(usage.mentions)
        if usage.computed:  # As in globals()[f"layer{i}"].
            stems = tuple(usage.mentions)
            numbered = (n for n in self._shell.user_ns if n.rstrip("0123456789") in stems)
            self._mention(numbered)

    def _mention(self, words: Iterable[str]) -> None:
        self._optional += sorted(word for word in words if not notebook.is_history(word))

    def _drain(self, queue: deque[str], required: bool) -> None:
        while queue:
            name = queue.popleft()
            if name not in self._done and notebook.is_variable(self._shell, name):
                self._done.add(name)
                self._pack_variable(name, required)

    def _pack_variable(self, name: str, required: bool) -> None:
        value = self._shell.user_ns[name]
        unmovable = self._packer.unmovable
        if what := self._refused.get(name):
            self._left_behind[name] = cannot_copy(name, what)
        else:
            known = len(unmovable)
            self._pack(Step(name, required), value)
            what = unmovable.get(id(value))
            if not what and len(unmovable) > known and hasattr(type(value), "__next__"):
                what = f"an iterator over {next(reversed(unmovable.values()))}"
        if what and name in self._include:
            raise StateError(cannot_copy(name, what))
        if what and required:
            self._packer.warnings.append(cannot_copy(name, what))
        if self._computed and type(value) is str and len(value) < 10_000:
            self._mention(WORD.findall(value))

    def _pack(self, step: Step, value: object) -> None:
        try:
            self._packer.pack(step, value)
        except Exception as error:
            what = f"an object that cannot be pickled ({summarize(error)})"
            raise _Refused(step.name, what) from error
        while self._packer.usages:
            self._want(self._packer.usages.pop(), step.required)

    def _pack_calls(self, calls: Iterable[loading.Call]) -> None:
        if "" in self._refused:
            self._packer.warnings.append(cannot_copy("", self._refused[""], buried=True))
            return
        for function, args in calls:
            self._packer.defer(function, *args)
        self._pack(Step("", required=False), None)

    def _patches(self) -> Iterator[loading.Call]:
        for patch in patches.find_patches(self._shell.user_global_ns, self._cells.sources()):
            yield _patch, patch
        if "get_ipython" in self._identifiers:
            for kind, name, magic in notebook.added_magics(self._shell, self._identifiers):
                is_method = isinstance(magic, MethodType) and hasattr(magic.__self__, "magics")
                source = (type(magic.__self__), magic.__name__) if is_method else (magic, "")
                yield notebook.add_magic, (self._shell, kind, name, *source)
        if "torch" in sys.modules:
            from nbcuda.state.torch_objects import global_hooks

            yield from global_hooks()

    def _imports(self) -> Iterator[loading.Call]:
        reached = self._packer.modules | _imported_by(self._tree)
        submodules = list(modules.submodules_named(reached, self._identifiers))
        yield len, (submodules,)  # Loading the argument imports them.
        for module in modules.own_modules(reached | {m.__name__ for m in submodules}):
            yield from ((_patch, patch) for patch in patches.module_data(module))
            if modules.is_stale(module):
                self._packer.warnings.append(
                    f"`{module.__name__}` has changed on disk since the notebook imported it, and "
                    "the check ran the new code; reload it with `importlib.reload` so both agree"
                )
        if "torch" in sys.modules:
            from nbcuda.state.torch_objects import operators_named

            yield from operators_named(self._identifiers | reached)

    def _leave_the_rest_behind(self) -> None:
        for name in self._shell.user_ns.keys() - self._done:
            if notebook.is_variable(self._shell, name) and not notebook.is_history(name):
                self._left_behind[name] = (
                    f"`{name}` was not copied to the checking kernel, because the cell does not "
                    f"name it; add `-i {name}`"
                )


def _imported_by(tree: ast.Module) -> set[str]:
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module)
    return names


def _patch(owner: object, name: str, value: object) -> None:
    if type(value) is not Placeholder:  # The library's own value is more use than none.
        setattr(owner, name, value)


def unpack_inputs(shell: InteractiveShell, connection: socket.socket) -> tuple[str, ...]:
    """Receive what `pack_inputs` packed, and make this process like the notebook.

    Returns the warnings that only this side can know about.
    """
    delivery = Delivery(connection)
    preamble: _Preamble = delivery.manifest.preamble
    preamble.surroundings.apply()
    preamble.cells.install(shell)
    shell.compile.flags = preamble.compiler_flags
    shell.user_ns.update({name: Placeholder(why) for name, why in preamble.left_behind.items()})
    loader = loading.Loader(shell, delivery)
    with loader.active():
        _load_variables(loader, delivery.manifest.steps)
        for function, args in loader.deferred:
            try:
                function(*args)
            except Exception as error:
                loader.warnings.append(
                    f"a change that the notebook made to a library could not be repeated "
                    f"({summarize(error)}); make it inside the checked cell"
                )
    if hash(__name__) != preamble.string_hash:
        loader.warnings += preamble.order_warnings
    loader.warnings += apply_settings(preamble.settings, preamble.identifiers)
    return tuple(dict.fromkeys(loader.warnings))


def _load_variables(loader: loading.Loader, steps: Sequence[Step]) -> None:
    namespace = loader.shell.user_ns
    for index, step in enumerate(steps):
        try:
            value = loader.load_step()
        except Exception as error:
            subject = f"`{step.name}`" if step.name else "the notebook's changes to its modules"
            message = (
                f"{subject} could not be rebuilt in the checking kernel ({summarize(error)}); "
                "create it inside the checked cell"
            )
            if step.required:
                raise StateError(message) from error
            if not step.name:
                loader.warnings.append(message)
            # The rest of the pickle may refer to what failed. The cell may need none of it.
            namespace.update({s.name: Placeholder(message) for s in steps[index:] if s.name})
            return
        if step.name:
            namespace[step.name] = value
