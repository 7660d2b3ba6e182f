"""`ninfer-serve`, whose device meets the fault in $FAULT at the first step after SIGUSR1."""

import os
import signal
import sys
import threading

from ninfer.backend.device import Event
from ninfer.engine import core
from ninfer.errors import DeviceError
from ninfer_server import main


def crash():
    raise DeviceError("CUDA could not wait: an illegal memory access was encountered")


def hang():
    threading.Event().wait()


def spin():
    while True:
        os.sched_yield()


if __name__ == "__main__":
    fault = {"crash": crash, "hang": hang, "spin": spin}[os.environ["FAULT"]]
    watches, watch = [], core.Core.watch
    core.Core.watch = lambda *arguments: watches.append(arguments)  # until the fault: a busy machine is slow too

    def meet_fault(_):
        while watches:
            watch(*watches.pop())
        fault()

    signal.signal(signal.SIGUSR1, lambda *_: setattr(Event, "wait", meet_fault))
    main._FAILED_SECONDS = float(os.environ["FAILED_SECONDS"])
    core._WRECK_SECONDS = 0.2
    sys.exit(main.main())
