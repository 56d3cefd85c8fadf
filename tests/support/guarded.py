"""Running one call under the guard."""

import pytest

import nbcuda


def finding_of(call, *args, **kwargs):
    with pytest.raises(nbcuda.Violation) as caught, nbcuda.guard():
        call(*args, **kwargs)
    (finding,) = caught.value.report.findings
    return finding


def offenders(finding):
    return [(list(each.position), each.value) for each in finding.offenders]
