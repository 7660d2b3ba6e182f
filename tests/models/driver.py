"""Steps a Workspace by hand, with no scheduler or runner."""

import itertools
from contextlib import contextmanager

import numpy as np

from ninfer.backend.device import Device
from ninfer.backend.operands import LANE, SEQUENCE
from ninfer.backend.program import Program
from ninfer.cache.pool import pages_for
from ninfer.engine.scheduler import Limits
from ninfer.engine.shapes import Shape
from ninfer.engine.workspace import Workspace
from ninfer.models import dflash, mtp, vision
from ninfer.models.architectures import builder_for
from ninfer.models.config import Config
from ninfer.models.layers import row_stride
from ninfer.models.proposal import ProposalHead
from ninfer.models.speculation import Speculation
from ninfer.weights.loader import Loader
from ninfer.weights.source import Source, open_source

# So hot that a draw is decided by its noise alone. The text is then the same however the logits were rounded.
SCORCHING = 1e12


@contextmanager
def driving(
    backend,
    model,
    drafter=None,
    *,
    width,
    lanes=1,
    context=1024,
    quantize=None,
    shortlist=False,
    token_count=None,
    copies=False,
    tower=None,
):
    """`drafter` is "mtp", a folder or a Source. `tower` is a folder."""
    source = open_source(str(model))
    config = Config.of_text_model(source.config)
    with Device(backend) as device:
        loader = Loader(device, source.open_checkpoint())
        target = builder_for(config)(config, loader)
        token_count, head = token_count or target.head.outputs, None
        if drafter == "mtp":
            drafter = mtp.build(config, loader, target, quantize)
        elif drafter:
            drafter = drafter if isinstance(drafter, Source) else open_source(str(drafter))
            drafter = dflash.build(drafter, loader, target, quantize)
        if drafter:
            head = (
                ProposalHead.shortlist(target, loader, token_count, quantize)
                if shortlist
                else ProposalHead.full(target)
            )
        limits = Limits(lanes, context, lanes * pages_for(context + width - 1), context, context)
        if tower:
            tower_source = open_source(str(tower))
            tower = vision.build(tower_source, tower_loader := Loader(device, tower_source.open_checkpoint()))
        speculation = Speculation(drafter, head, width, copies)
        workspace = Workspace(device, target, limits, token_count, speculation, tower=tower)
        workspace.commit()
        loader.load(workspace.scratch)
        if tower:
            tower_loader.load(workspace.scratch)
        if head:
            head.load(workspace.scratch)
        yield Driver(workspace)


class Driver:
    """The slots' pages are scattered over the pool."""

    def __init__(self, workspace):
        self.workspace = workspace
        self._programs = {}
        workspace.page_tables.upload(np.random.default_rng(0).permutation(workspace.limits.pages))

    def admit(self, slot, prompt, temperature=0):
        lanes, lane = self.workspace.lanes, np.zeros((), LANE)
        lanes.histories[slot][: len(prompt)].upload(prompt)
        lanes.counts[slot].fill_bytes(0)
        lanes.lanes[slot].upload(lane)
        limit = self.workspace.limits.context
        self.change_lane(slot, known=len(prompt), limit=limit, seed=slot, temperature=temperature, top_p=1)
        if head := self.workspace.speculation.head:
            head.include(prompt, self.workspace.scratch)

    def lane(self, slot):
        return self.workspace.lanes.lanes[slot].download()

    def change_lane(self, slot, **fields):
        lane = self.lane(slot)
        for name, value in fields.items():
            lane[name] = value
        self.workspace.lanes.lanes[slot].upload(lane)

    def known(self, slot):
        return self.workspace.lanes.histories[slot].download()[: self.lane(slot)["known"]].tolist()

    def drafts(self, slot):
        lane = self.lane(slot)
        return self.workspace.lanes.histories[slot].download()[lane["known"] :][: lane["drafted"]].tolist()

    def plant_drafts(self, slot, drafts):
        self.workspace.lanes.histories[slot][int(self.lane(slot)["known"]) :][: len(drafts)].upload(drafts)
        self.change_lane(slot, drafted=len(drafts))

    def prefill(self, lengths, chunks):
        """Runs so many rows of each slot, in steps of the sizes that `chunks` cycles through.

        Returns the logits of each sequence's last row in each step, by (slot, position).
        """
        logits, done, sizes = {}, [0] * len(lengths), itertools.cycle(chunks)
        while done != list(lengths):
            spans, room = [], next(sizes)
            for slot, length in enumerate(lengths):
                if rows := min(length - done[slot], room):
                    spans.append((slot, rows))
                    done[slot] += rows
                    room -= rows
            padded = min(sum(rows for _, rows in spans) + 3, self.workspace.limits.chunk)
            last_rows = self._run(spans, Shape(padded, len(lengths), 0))
            logits |= {(slot, done[slot] - 1): row for (slot, _), row in zip(spans, last_rows, strict=False)}
        return logits

    def round(self, slots, width=1, drafts=0):
        """Returns the logits as [sequence, row, token]. Lanes that are not among `slots` are padding."""
        lanes = self.workspace.limits.lanes
        logits = self._run([(slot, 1) for slot in slots], Shape(lanes * width, lanes, width, drafts))
        return logits[: len(slots) * width].reshape(len(slots), width, -1)

    def draft(self, slots, count):
        """Runs the drafter alone. Returns the logits of its last pass, as [sequence, row, column]."""
        workspace, speculation = self.workspace, self.workspace.speculation
        self._upload([(slot, 1) for slot in slots])
        program = Program(workspace.device)
        workspace.drafting.draft(program, workspace.sequences, count)
        program.finish(workspace.scratch).run()
        rows, columns = 1 if speculation.drafter.kind == "mtp" else count + 1, speculation.head.matrix.outputs
        return workspace.activations.logits.view((len(slots), rows, row_stride(columns))).download()[..., :columns]

    def _run(self, spans, shape):
        workspace = self.workspace
        if shape not in self._programs:
            self._programs[shape] = workspace.record(shape).finish(workspace.scratch, capture=shape.width > 0)
        self._upload(spans)
        self._programs[shape].run()
        return workspace.activations.logits.download()[:, : workspace.model.head.outputs]

    def _upload(self, spans):
        sequences = np.zeros(self.workspace.limits.lanes, SEQUENCE)
        sequences["slot"][: len(spans)], sequences["rows"][: len(spans)] = zip(*spans, strict=True)
        sequences["first_row"] = np.cumsum(sequences["rows"]) - sequences["rows"]
        self.workspace.sequences.upload(sequences)
