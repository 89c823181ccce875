"""python -m simulated_gpu [--unless-real] SCRIPT [ARGUMENT...], or anything else that may follow `python`.

--unless-real is for tests. It uses the machine's own GPUs if there are any. If there are none and the simulator cannot
be built, the program runs without GPUs and finds the reason in WHY_NO_GPU, unless REQUIRE_GPU_TESTS is set.
"""

import os
import sys

from .launch import CannotBuild, environment


def has_real_gpu():
    import torch

    return torch.cuda.device_count() > 0


def main(arguments):
    is_for_tests = arguments[:1] == ["--unless-real"]
    if is_for_tests:
        arguments = arguments[1:]
    if not arguments:
        sys.exit(__doc__)
    try:
        variables = os.environ if is_for_tests and has_real_gpu() else environment()
    except CannotBuild as error:
        reason = f"The GPU simulator cannot be built: {error}."
        if not is_for_tests or os.environ.get("REQUIRE_GPU_TESTS"):
            sys.exit(reason)
        variables = os.environ | {"WHY_NO_GPU": reason}
    os.execve(sys.executable, [sys.executable, *arguments], variables)


main(sys.argv[1:])
