"""Reading the exception that ended a run."""

from __future__ import annotations

from collections.abc import Iterator

from nbcuda.diagnosis.logs import is_device_error


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """An exception, its causes and the members of its groups, each once."""
    pending, seen = [error], set()
    while pending:
        each = pending.pop()
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            members = getattr(each, "exceptions", ())
            pending += [each.__context__, each.__cause__]
            if isinstance(members, tuple):
                pending += [m for m in reversed(members) if isinstance(m, BaseException)]


def message(error: BaseException) -> str:
    try:
        return str(error)[:100_000]
    except Exception:
        return "<the exception's text could not be read>"


def is_from_device(error: BaseException | None) -> bool:
    """Whether an assert or a sticky error is behind the exception."""
    return any(is_device_error(message(each)) for each in chain(error))
