"""The time and memory that `nbcuda explain` takes over huge logs of awkward shapes."""

import io
import time

import harness

from nbcuda.diagnosis import explain_file

ASSERT = b"Loss.cu:250: kernel: block: [0,0,0], thread: [1,0,0] Assertion `t < n_classes` failed."
SHAPES = {
    "training output": b"epoch 3, step 1200: loss 0.2318, accuracy 0.9312, 412 samples/s\n",
    "failed tests": b"FAILED tests/test_m.py::test_a - AssertionError: check failed, error 0.1\n",
    "nothing but asserts": ASSERT + b"\n",
    "one line of asserts": ASSERT,
    "one line that never ends an assert": ASSERT[:-8],
    "one line of one letter": b"a",
}


def measure(log: bytes) -> tuple[float, float]:
    with harness.extra_memory() as peak:
        start = time.perf_counter()
        explain_file(io.BytesIO(log))
    return time.perf_counter() - start, peak[0]


def main() -> None:
    size = 100_000 if harness.parser(__doc__).parse_args().quick else 100_000_000
    for name, unit in SHAPES.items():
        log = unit * (size // len(unit))
        (tenth, _), (seconds, extra) = measure(log[: size // 10]), measure(log)
        print(
            f"{size / 1e6:g} MB, {name}: {seconds:.1f} s, {seconds / tenth:.1f}x a tenth of it;",
            f"{extra:.0f} MiB extra [at most 100: {harness.verdict(extra <= 100)}]",
        )


if __name__ == "__main__":
    main()
