"""Tells the device about a job that takes a slot: its tokens, its sampler and where it stands."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend.operands import IN_PROMPT, LANE, MOST_STOPS
from .job import Job
from .workspace import Workspace

_SHORTLIST_HISTORY = 16384  # cached tokens that the proposal head is shown again; it has mostly seen them before


def admit(workspace: Workspace, slot: int, job: Job, start: int) -> None:
    """Queues it all. The slot's state has the job's tokens before `start`."""
    lanes, sampling = workspace.lanes, job.sampling
    token_count = lanes.counts.shape[1]
    if workspace.offload:
        workspace.offload.admit(slot)
    output = np.array(job.output, np.int32)  # a job that was paused has some
    history = np.concatenate([job.prompt, output])
    lanes.histories[slot][: job.length].upload(history)
    if workspace.ngrams:
        workspace.ngrams.admit(slot, history, start)
    if job.output or sampling.repetition_penalty != 1:
        counts = np.bincount(output, minlength=token_count)
        counts[job.prompt] |= IN_PROMPT
        lanes.counts[slot].upload(counts)
    else:
        lanes.counts[slot].fill_bytes(0)
    if sampling.logit_bias:
        biases = np.zeros(token_count, np.float32)
        biases[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        lanes.biases[slot].upload(biases)
    lanes.lanes[slot].upload(_lane_of(job, start, token_count))


def shortlist_prompt(workspace: Workspace, job: Job, start: int) -> None:
    """Only drafts need this, so it goes behind the job's first step, where it does not delay the first token."""
    if head := workspace.speculation.head:
        first = max(min(start, len(job.prompt)) - _SHORTLIST_HISTORY, 0)
        head.include(job.prompt[first:], workspace.scratch)


def _lane_of(job: Job, start: int, token_count: int) -> NDArray[Any]:
    sampling, stops = job.sampling, job.device_stops
    fields = vars(sampling) | {
        "processed": start,
        "known": job.length,
        "limit": job.final_length,
        "seed": sampling.seed % 2**64,
        "top_k": sampling.top_k if 0 < sampling.top_k < token_count else 0,
        "repetition_penalty": sampling.repetition_penalty if sampling.repetition_penalty != 1 else 0,
        "biased": bool(sampling.logit_bias),
        "odds": 0 if job.top_logprobs is None else 1 + job.top_logprobs,
        "stop_count": len(stops),
        "stops": stops + [0] * (MOST_STOPS - len(stops)),
    }
    if job.pictures:
        fields |= {"charted": len(job.pictures.chart.entries), "lag": job.pictures.chart.lag}
    return np.array(tuple(fields.get(name, 0) for name in LANE.names or ()), LANE)
