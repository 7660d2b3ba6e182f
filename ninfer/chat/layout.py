"""Finds where each message begins in what a template renders, with no further render.

The template's outermost loops are made to put out a mark before each item, and one after the last. A mark is an empty
string, so the text stays as it was.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Self

from jinja2 import Environment, nodes

from .request import Message

_FILTER = "ninfer_mark"
_ENDING_LENGTH = 64


class _Mark(str):
    item: object

    def __str__(self) -> Self:
        return self


def _mark(item: object) -> _Mark:
    mark = _Mark()
    mark.item = item
    return mark


def marked(environment: Environment, source: str) -> nodes.Template:
    environment.filters[_FILTER] = _mark
    tree = environment.parse(source)
    tree.body = _with_marks(tree.body)
    tree.set_environment(environment)
    return tree


def _with_marks(body: list[nodes.Node]) -> list[nodes.Node]:
    result = []
    for node in body:
        result.append(node)
        if isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body = _with_marks(branch.body)
            node.else_ = _with_marks(node.else_)
        elif isinstance(node, nodes.For) and isinstance(node.target, nodes.Name) and node.find(nodes.Output):
            item = nodes.Name(node.target.name, "load")
            node.body.insert(0, _output_mark(item, node.lineno))
            result.append(_output_mark(nodes.Name("messages", "load"), node.lineno))  # a constant would be folded away
    return result


def _output_mark(item: nodes.Expr, line: int) -> nodes.Node:
    return nodes.Output([nodes.Filter(item, _FILTER, [], [], None, None)]).set_lineno(line)


def runs(chunks: Iterable[str]) -> tuple[list[str], list[object]]:
    """A marked template's output as runs of text, and the item that each was rendered for."""
    texts: list[str] = []
    items: list[object] = [None]
    run: list[str] = []
    for chunk in chunks:
        if type(chunk) is _Mark:
            texts.append("".join(run))
            items.append(chunk.item)
            run = []
        else:
            run.append(chunk)
    return [*texts, "".join(run)], items


def starts(messages: Sequence[Message], texts: list[str], items: list[object], opening: str) -> list[int]:
    """Where each message begins, and last where the generation prompt does, which usually reads `opening`.

    The messages must be distinct objects. One that has no text of its own begins where the next does.
    """
    offsets = [0, *accumulate(map(len, texts))]
    run_of = {id(item): run for run, item in enumerate(items) if texts[run]}
    own_runs = [run_of.get(id(message)) for message in messages]
    last = max((run for run in own_runs if run is not None), default=None)
    if last is None:
        return _starts_by_content(messages, "".join(texts), opening)
    place = offsets[last + 1]
    if opening and "".join(texts[last:]).endswith(opening):
        place = offsets[-1] - len(opening)
    places = [place]
    for run in reversed(own_runs):
        if run is not None and offsets[run] < place:
            place = offsets[run]
        places.append(place)
    return places[::-1]


def _starts_by_content(messages: Sequence[Message], text: str, opening: str) -> list[int]:
    """For a template that loops in some other way: a message begins where the content of the one before ends."""
    end = len(text.removesuffix(opening))
    places = [0]
    for message in messages[:-1]:
        ending = message["content"].strip()[-_ENDING_LENGTH:]
        found = text.find(ending, places[-1], end)
        places.append(places[-1] if found < 0 else found + len(ending))
    return [*places, end]
