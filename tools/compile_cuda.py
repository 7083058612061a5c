"""Compile every kernel variant with the NVRTC that torch brings. It needs no GPU."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from tinsmith.native import library


def compiles(name: str, capability: int) -> bool:
    try:
        library.ops()._compile_for_cuda(name, capability)
    except RuntimeError as error:
        print(f"{name}: {error}", file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, default=90, help="90 is an H100 (default)")
    parser.add_argument("only", nargs="?", default="", help="compile only the kernels whose name begins with this")
    arguments = parser.parse_args()
    capability = arguments.capability
    library.load_nvrtc()
    names = [name for name in library.ops()._kernel_names("cuda").split() if name.startswith(arguments.only)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        good = sum(pool.map(lambda name: compiles(name, capability), names))
    print(f"{good} of {len(names)} kernels compile for compute capability {capability}")
    return 0 if names and good == len(names) else 1


if __name__ == "__main__":
    sys.exit(main())
