"""Run one example of the table with no guard, and print how it ended: ``DEVICE ID``.

On a GPU this ruins the process's CUDA context, which is why it is a program of its own.
"""

import sys

import torch

from support.behaviour import EXAMPLES

if __name__ == "__main__":
    device, name = sys.argv[1:]
    (example,) = [each for each in EXAMPLES if each.id == name]
    try:
        example.run(example.prepare(device), device)
        if device == "cuda":
            torch.cuda.synchronize()
    except (IndexError, RuntimeError) as error:
        print(f"raised {error}")
    else:
        print("returned")
