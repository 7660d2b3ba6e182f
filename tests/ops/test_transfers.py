"""Moving bytes within a device, and between it and the host while its queue runs."""

import mmap
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from ninfer.backend import ops, transfers
from ninfer.backend.device import Event
from ninfer.backend.operands import SIGNAL

from .compare import assert_same_bits

PATIENCE_SECONDS = 60
# Each is an offset in the target, an offset in the source, and a length.
PIECES = np.array([(0, 4096, 4096), (4100, 3, 1), (4352, 0, 0), (5001, 70, 999), (8192, 256, 300_032)])
SIZE = 1 << 19


def spans(target, source, pieces=PIECES):
    return pieces + np.array([target, source, 0])


def moved(source, pieces=PIECES):
    target = np.zeros_like(source)
    for to, start, length in pieces:
        target[to : to + length] = source[start : start + length]
    return target


@contextmanager
def host_memory(device, pinned):
    memory = np.frombuffer(mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE), np.uint8)
    if pinned:
        transfers.pin(device, memory.ctypes.data, SIZE)
    try:
        yield memory
    finally:
        if pinned:
            transfers.unpin(device, memory.ctypes.data)


@pytest.fixture
def data(rng):
    return rng.integers(1, 256, SIZE, np.uint8)


@pytest.mark.parametrize(
    "pieces",
    [PIECES[:0], PIECES, np.c_[np.arange(700) * 512, np.arange(700)[::-1] * 256, [256] * 700]],
    ids=["none", "uneven", "many"],
)
def test_copies_take_their_turn_in_the_queue(rig, data, pieces):
    source, target = (rig.allocate((SIZE,), np.uint8) for _ in range(2))
    source.upload(data)
    wanted = spans(target.address, source.address, pieces)
    transfers.copy(rig.device, wanted)
    wanted[:] = 0
    source.fill_bytes(0)
    assert_same_bits("the target", target.download(), moved(data, pieces))


@pytest.mark.parametrize("pinned", [False, True], ids=["pageable", "pinned"])
def test_transfers_go_both_ways(rig, data, pinned):
    source, target = (rig.allocate((SIZE,), np.uint8) for _ in range(2))
    with host_memory(rig.device, pinned) as host:
        source.upload(data)
        transfers.transfer(rig.device, spans(host.ctypes.data, source.address), Event(rig.device).record())
        assert_same_bits("the host's memory", host, moved(data))
        host[:] = data
        transfers.transfer(rig.device, spans(target.address, host.ctypes.data))
        transfers.transfer(rig.device, PIECES[:0])
        host[:] = 0
        assert_same_bits("the device's memory", target.download(), moved(data))


def test_threads_transfer_beside_a_busy_queue_and_wait_only_for_their_event(rig, data):
    device, signal = rig.device, rig.allocate((1,), SIGNAL, mapped=True)
    *buffers, filled = (rig.allocate((SIZE,), np.uint8) for _ in range(4))
    stall = rig.program(lambda program: (ops.post(program, signal), ops.wait(program, signal, PATIENCE_SECONDS)))
    state = signal.host_array()[0]

    def round_trip(index, host):
        host[:] = data + index
        transfers.transfer(device, np.array([[buffers[index].address, host.ctypes.data, SIZE]]))
        host[:] = 0
        transfers.transfer(device, spans(host.ctypes.data, buffers[index].address))
        return host

    # CUDA sets things up at their first use, which can wait for the device. That must not be behind the stall.
    state["answered"] = 1
    stall.run()
    with host_memory(device, True) as pinned, host_memory(device, True) as late, ThreadPoolExecutor(4) as threads:
        hosts, after_filling = [pinned, np.empty_like(data), np.empty_like(data)], Event(device)
        device.synchronize()
        list(threads.map(round_trip, range(3), hosts))
        stall.run()
        try:
            filled.fill_bytes(7)
            whole = np.array([[late.ctypes.data, filled.address, SIZE]])
            waiting = threads.submit(transfers.transfer, device, whole, after_filling.record())
            for index, host in enumerate(threads.map(round_trip, range(3), hosts)):
                assert_same_bits(f"what thread {index} got back", host, moved(data + index))
            assert not state["failed"], "the transfers waited for the queue"
            assert not waiting.done(), "a transfer did not wait for its event"
        finally:
            state["answered"] = 2
        waiting.result()
        assert_same_bits("the transfer after the event", late, 7)


def test_pinning_beside_a_stalled_queue_leaves_its_owner_free_to_answer(rig, data):
    """The host tier pins a slab while a round waits for its masks. The engine unpins only once it owes no answer."""
    device, signal = rig.device, rig.allocate((1,), SIGNAL, mapped=True)
    source, target = (rig.allocate((SIZE,), np.uint8) for _ in range(2))
    stall = rig.program(lambda program: (ops.post(program, signal), ops.wait(program, signal, PATIENCE_SECONDS)))
    state, earlier, later = signal.host_array()[0], Event(device), Event(device)

    def save_to_a_new_slab(slabs):
        host = slabs.enter_context(host_memory(device, True))
        transfers.transfer(device, spans(host.ctypes.data, source.address), earlier)
        return host

    def finish_a_step():
        earlier.wait()
        target.upload(np.zeros_like(data))
        transfers.copy(device, spans(target.address, source.address))
        later.record()

    with ThreadPoolExecutor(1) as thread, ExitStack() as slabs:
        source.upload(data)
        earlier.record()
        state["answered"] = 1  # as above, nothing is first used behind the stall
        stall.run()
        finish_a_step()
        thread.submit(save_to_a_new_slab, slabs).result()
        device.synchronize()

        earlier.record()
        stall.run()
        try:
            saving = thread.submit(save_to_a_new_slab, slabs)
            wait([saving], timeout=1)  # pinning may wait for the queue, but by now it has begun
            finish_a_step()
        finally:
            state["answered"] = 2
        later.wait()
        assert not state["failed"], "the answer had to wait for the pinning, which waited for the answer"
        assert_same_bits("the new slab", saving.result(), moved(data))
        assert_same_bits("the owner's copy", target.download(), moved(data))
        thread.submit(slabs.close).result()
