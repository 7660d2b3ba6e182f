"""Keeps the device's slots filled with the experts that the policy wants there.

A batch of swaps takes four turns, and a step never waits for any of them:

    worker    reads the counts, and asks the policy
    engine    takes the victims out of `places`, and marks that point of the queue
    worker    copies the experts in, once the queue has passed the mark
    engine    enters them in `places`

So `places` changes only in queue order, and a slot is overwritten only when no op can be reading it.
"""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..backend.device import Event
from ..backend.memory import Tensor
from .link import Link, awaited, spans_of
from .policy import ABSENT, CachePolicy, Numbers, Swaps
from .store import ExpertStore
from .usage import Usage

_BATCH_BYTES = 256 << 20  # some milliseconds of the link, which the misses need too
_STEPS_BETWEEN_SURVEYS = 8
_STEPS_BEFORE_WINDOWS_CACHE = 16  # so that the rounds between a prompt's chunks do not refill them


class DeviceCache:
    """For the engine's thread. While the worker has a turn, the policy is the worker's."""

    def __init__(
        self,
        places: Tensor,
        slots: NDArray[np.int64],
        policy: CachePolicy,
        store: ExpertStore,
        usage: Usage,
        link: Link,
        worker: Executor,
    ) -> None:
        """`slots` has the address of each."""
        self.places = np.zeros(places.shape, np.int64)  # as the device's will be, once the queue has drained
        self.promoted_bytes = 0
        self._places_on_device = places
        self._slots = slots
        self._policy = policy
        self._store = store
        self._usage = usage
        self._link = link
        self._worker = worker
        self._sizes = np.repeat(store.plan.expert_bytes, store.plan.expert_count)
        self._batch = min(max(_BATCH_BYTES // max(store.plan.expert_bytes), 1), store.largest_loan)
        self._learns = len(slots) > 0 or store.file is not None  # host memory follows the scores too
        self._vacated = Event(places.arena.device).record()
        self._turn: Future[Callable[[], None]] | None = None  # the worker's, which gives the engine's next
        self._steps_to_survey = _STEPS_BETWEEN_SURVEYS
        self._steps_to_windows = 0

    def fill(self) -> None:
        """With what the policy starts from. Nothing may be using the slots."""
        slots = np.flatnonzero(self._policy.expert_in != ABSENT)
        for first in range(0, len(slots), self._store.largest_loan):
            some = slots[first : first + self._store.largest_loan]
            experts = self._policy.expert_in[some]
            self._install(experts, some, self._copy_in(experts, some))
        self.promoted_bytes = 0

    def advance(self) -> None:
        """For before each small batch."""
        self._steps_to_survey -= 1
        self._steps_to_windows -= 1
        if self._turn and self._turn.done():
            self._take_turn(self._turn)
        if self._learns and not self._turn and self._steps_to_survey <= 0:
            if self._steps_to_windows <= 0:
                self._policy.restore_windows()
            self._steps_to_survey = _STEPS_BETWEEN_SURVEYS
            self._turn = self._worker.submit(self._survey)

    def yield_windows(self) -> bool:
        """Completes the batch under way and empties the windows. True if steps in the queue may be reading them."""
        while self._turn:
            self._vacated.wait()  # however long the queue takes, that is no timeout
            self._take_turn(self._turn)
        self._steps_to_survey = 0  # the prompt's routing says what the reply will need
        self._steps_to_windows = _STEPS_BEFORE_WINDOWS_CACHE
        dropped = self._policy.withdraw_windows()
        if len(dropped):
            self._set_places(dropped, 0)
        return len(dropped) > 0

    def _take_turn(self, turn: Future[Callable[[], None]]) -> None:
        self._turn = None
        awaited(turn)()

    def _vacate(self, swaps: Swaps) -> None:
        if not len(swaps.experts):
            return
        if len(swaps.experts) == self._batch:  # there are more
            self._steps_to_survey = 0
        self._set_places(swaps.victims[swaps.victims != ABSENT], 0)
        self._turn = self._worker.submit(self._promote, swaps, self._vacated.record())

    def _install(self, experts: Numbers, slots: Numbers, arrived: NDArray[np.bool_]) -> None:
        self._policy.vacate(slots[~arrived])
        self._set_places(experts[arrived], self._slots[slots[arrived]])
        self.promoted_bytes += int(self._sizes[experts[arrived]].sum())

    def _set_places(self, experts: Numbers, addresses: NDArray[np.int64] | int) -> None:
        self.places.reshape(-1)[experts] = addresses
        self._places_on_device.upload(self.places)

    # ---- On the worker's thread ----

    def _survey(self) -> Callable[[], None]:
        self._policy.observe(self._usage.take())
        swaps = self._policy.propose(self._batch)
        self._store.advise(self._policy.scores, self._policy.on_device)
        return partial(self._vacate, swaps)

    def _promote(self, swaps: Swaps, vacated: Event) -> Callable[[], None]:
        self._link.wait(vacated)
        return partial(self._install, swaps.experts, swaps.slots, self._copy_in(swaps.experts, swaps.slots))

    def _copy_in(self, experts: Numbers, slots: Numbers) -> NDArray[np.bool_]:
        """Whether each could be read."""
        with self._store.borrow(experts) as loan:
            self._link.copy(spans_of(self._slots[slots], loan.addresses, self._sizes[experts]))
            arrived: NDArray[np.bool_] = loan.addresses != 0
        return arrived
