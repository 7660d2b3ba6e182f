"""Prints the model that scripts/serve starts, and says why on stderr. Prints nothing if its flags name one."""

import sys

from ninfer.backend.device import Device
from ninfer.cli.catalog import SERVE
from ninfer.cli.options import engine_options
from ninfer.cli.parser import CommandParser
from ninfer.engine.options import EngineOptions
from ninfer.engine.startup import diagnose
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
        is_present, reason = diagnose(str(error))
        return SMALL, f"the GPU cannot be used ({reason})" if is_present else reason
    room = min(free, options.vram_budget or free)
    found = f"there is room for {room / GIB:.1f} GiB on the {gpu.name}"
    if room < LARGE_NEEDS:
        return SMALL, f"{found}, and {LARGE} needs {LARGE_NEEDS // GIB} GiB"
    return LARGE, found


def main() -> None:
    parser = CommandParser(SERVE, prog="scripts/serve")
    parser.needs_model = False
    try:
        args = parser.parse_args()
        if args.model:
            return
        model, reason = pick(engine_options(args))
    except NInferError as error:
        sys.exit(f"{parser.prog}: {error}")
    print(f"No MODEL was given, so serving {model}: {reason}", file=sys.stderr)
    print(model)


if __name__ == "__main__":
    main()
