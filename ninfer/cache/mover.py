"""Carries out the cache's copies. Those that leave the device run on worker threads, beside the decoding."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ..backend import transfers
from ..backend.device import Device, Event
from ..errors import DeviceError
from ..host.pinning import Pinner
from .copies import Done, End
from .disk import DiskStore
from .disk_copies import DiskCopies
from .host import HostBlocks
from .path import Path
from .spans import DeviceBlocks, joined
from .tree import Tier

log = logging.getLogger("ninfer")

_SLAB_BYTES = 64 << 20
_MOST_COPIES = 4  # to and from each of two tiers


class Mover:
    """A `Copier`. It is used on the engine's thread, to which `post` hands the news that a copy is done."""

    def __init__(
        self,
        device: Device,
        blocks: DeviceBlocks,
        host_blocks: int,
        store: DiskStore | None,
        settle: Callable[[int], None],
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._device = device
        self._blocks = blocks
        self._settle = settle
        self._post = post
        self._pinner = Pinner(device)
        size = blocks.block_bytes
        self._host = HostBlocks(host_blocks, size, max(_SLAB_BYTES // size, 1), self._pinner)
        self.disk = DiskCopies(store, device, blocks, self._pinner) if store is not None else None
        self._workers = ThreadPoolExecutor(_MOST_COPIES, "ninfer-cache")
        self._idle_events = [Event(device) for _ in range(_MOST_COPIES)]
        self._has_warned = False
        self._is_closed = False

    def settle(self, slot: int) -> None:
        self._settle(slot)

    def copy(self, source: End, target: End) -> None:
        """A GPU takes a call for each span, while a first token may be waiting. So there are as few as can be."""
        blocks = self._blocks
        if isinstance(source.state, int):
            assert not isinstance(target.state, int), "a copy is to or from blocks"
            batches = [joined(blocks.pieces(source).into(blocks.addresses(target.pages + target.state)))]
        else:
            # The lane's page may be one of the blocks that the checkpoint had until now.
            state = blocks.pieces(target._replace(pages=[])).out_of(blocks.addresses(source.state))
            pages = blocks.pieces(target._replace(state=[])).out_of(blocks.addresses(source.pages))
            batches = [joined(state), pages[pages[:, 0] != pages[:, 1]]]
        for spans in filter(len, batches):
            transfers.copy(self._device, spans)

    def start(self, path: Path, source: End, target: End, done: Done) -> None:
        if self._is_closed:
            return
        event = self._idle_events.pop().record()

        def finish(nbytes: int | None) -> None:
            self._idle_events.append(event)
            if not self._is_closed:
                done(nbytes)

        def work() -> None:
            nbytes = None
            try:
                nbytes = self._move(path, source, target, event)
            except Exception as error:
                if not self._has_warned:
                    is_bug = not isinstance(error, DeviceError | OSError | MemoryError)
                    message = "A copy from the %s to the %s failed, so that state will be computed again: %s"
                    log.warning(message, source.tier, target.tier, error, exc_info=is_bug)
                self._has_warned = True
            self._post(partial(finish, nbytes))

        self._workers.submit(work)

    def is_on_disk(self, path: Path) -> bool:
        return self.disk is not None and path.key in self.disk.store

    def note_use(self, path: Path) -> None:
        assert self.disk, "there is no disk tier"
        self.disk.store.touch(path.key)

    def close(self) -> None:
        """Waits for the copies under way, but tells nobody of them. The device must still be open."""
        self._is_closed = True
        self._workers.shutdown()
        if self.disk:
            self.disk.close()
        self._pinner.close()
        self._host.close()

    def _move(self, path: Path, source: End, target: End, after: Event) -> int | None:
        if source.tier is Tier.DISK:
            assert self.disk, "there is no disk tier"
            return self.disk.read(path, _blocks_of(source), self._blocks.pieces(target), after)
        if target.tier is Tier.DISK:
            assert self.disk, "there is no disk tier"
            if source.tier is Tier.HOST:
                return self.disk.write_from_host(path, self._host.buffers(_blocks_of(source)))
            return self.disk.write_from_device(path, self._blocks.pieces(source), after)
        if source.tier is Tier.HOST:
            spans = self._blocks.pieces(target).out_of(self._host.addresses(_blocks_of(source)))
        else:
            spans = self._blocks.pieces(source).into(self._host.addresses(_blocks_of(target)))
        if len(spans):
            transfers.transfer(self._device, spans, after)
        return int(spans[:, 2].sum())


def _blocks_of(end: End) -> list[int]:
    assert not isinstance(end.state, int), "only the device has slots"
    return end.pages + end.state
