"""Prints the model that scripts/serve starts when it is given none, and says why on stderr."""

import argparse
import sys

from ninfer.backend.device import Device
from ninfer.cli.options import add_engine_options, engine_options
from ninfer.engine.options import EngineOptions
from ninfer.errors import DeviceError, NInferError

LARGE = "unsloth/Qwen3.8-27B-NVFP4"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GIB = 1 << 30
LARGE_NEEDS = 25 * GIB  # 21 GiB of weights, the workspace, four lanes' state and a useful context


def pick(options: EngineOptions) -> tuple[str, str]:
    """The model, and the reason for it."""
    if options.device == "cpu":
        return SMALL, "it runs well on the CPU"
    try:
        with Device(0 if options.device == "auto" else options.device, cublaslt=False) as gpu:
            free = gpu.free_bytes()
    except DeviceError as error:
        return SMALL, f"there is no GPU to use ({error})"
    room = min(free, options.vram_budget or free)
    found = f"there is room for {room / GIB:.1f} GiB on the {gpu.name}"
    if room < LARGE_NEEDS:
        return SMALL, f"{found}, and {LARGE} needs {LARGE_NEEDS // GIB} GiB"
    return LARGE, found


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/serve", add_help=False, allow_abbrev=False)
    add_engine_options(parser, prefix_reuse=True)
    args, _ = parser.parse_known_args([SMALL, *sys.argv[1:]])
    try:
        model, reason = pick(engine_options(args))
    except NInferError as error:
        sys.exit(f"{parser.prog}: {error}")
    print(f"No MODEL was given, so serving {model}: {reason}", file=sys.stderr)
    print(model)


if __name__ == "__main__":
    main()
