"""The time and extra memory that a finding in a huge index tensor takes, on one CPU thread."""

import time

import harness
import torch

import nbcuda


def measure(index: torch.Tensor) -> tuple[float, float]:
    with harness.extra_memory() as peak:
        start = time.perf_counter()
        try:
            with nbcuda.guard():
                torch.zeros(1000)[index]
        except nbcuda.Violation:
            seconds = time.perf_counter() - start
    return seconds, peak[0]


def main() -> None:
    largest = 100_000 if harness.parser(__doc__).parse_args().quick else 100_000_000
    torch.set_num_threads(1)
    print(harness.describe(torch.device("cpu")))
    measure(torch.tensor([1000]))  # loads what the first finding needs
    for name, limit in (("3 offenders", 1000), ("nearly all offenders", 2**62)):
        index = torch.randint(limit, (largest,))
        index[-3:] = 1000
        tenth, _ = measure(index[-largest // 10 :])
        seconds, extra = measure(index)
        print(
            f"{largest:,} int64, {name}: {seconds:.2f} s, {seconds / tenth:.1f}x a tenth of it;",
            f"{extra:.0f} MiB extra [at most 64: {harness.verdict(extra <= 64)}]",
        )
        del index


if __name__ == "__main__":
    main()
