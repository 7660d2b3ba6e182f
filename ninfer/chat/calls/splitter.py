"""Splits a reply's text into prose and calls."""

import secrets
from collections.abc import Mapping
from dataclasses import replace

from ..reply import CallDelta
from ..schema import ArgumentTypes
from .forms import CALL, END_CALL, FUNCTION, read_json, read_xml
from .scanner import Reading, Scanner, resume

Piece = str | CallDelta


class CallSplitter:
    """Only the `<tool_call>` token opens a call: the same characters, spelled out, are prose.

    Either form of call is read, whichever the template teaches. A call to a tool that was never declared is returned
    like any other, because the client's complaint is what lets the model correct itself.
    """

    def __init__(self, tools: Mapping[str, ArgumentTypes]) -> None:
        self._tools = tools
        self._scanner = Scanner()
        self._reading: Reading[None] | None = None
        self._call: CallDelta | None = None  # the latest, without arguments
        self._pieces: list[Piece] = []
        self._space = ""  # after the prose so far; a call would make it framing
        self._has_prose = False

    def feed(self, text: str, *, opens: bool = False) -> list[Piece]:
        """`opens` says that the text is the token."""
        if opens and not self._reading:
            self._scanner = Scanner()
            self._reading = self._read_calls()
        if self._reading:
            self._scanner.text += text
            self._resume()
        else:
            self._write_prose(text)
        return self._take()

    def finish(self, *, cut: bool) -> list[Piece]:
        """`cut` says that a limit ended the reply, which leaves an open call as it is."""
        if not cut:
            self._scanner.ended = True
            self._resume()
        if self._space and not self._call and not self._reading:
            self._pieces.append(self._space)
        return self._take()

    def _resume(self) -> None:
        if self._reading and not resume(self._reading):
            self._reading = None
            self._write_prose(self._scanner.text[self._scanner.position :])

    def _read_calls(self) -> Reading[None]:
        """Reads up to `</tool_call>`, which may close more than one call if the model left tags out."""
        scanner = self._scanner
        while True:
            start, previous = scanner.position, self._call
            while (yield from scanner.accept(CALL)):
                yield from scanner.space()
            opening = yield from scanner.sees(FUNCTION, "{")
            read = read_xml if opening == FUNCTION else read_json
            complete = opening and (yield from read(scanner, self._begin, self._write_arguments))
            if self._call is previous:
                scanner.position = start
            if not complete:
                return
            self._write_arguments("", closes=True)
            if (yield from scanner.accept(END_CALL)) or not (yield from scanner.sees(CALL, FUNCTION)):
                return

    def _begin(self, name: str) -> ArgumentTypes:
        index = self._call.index + 1 if self._call else 0
        self._call = CallDelta(index=index, id=f"call_{secrets.token_hex(12)}", name=name)
        self._pieces.append(replace(self._call, opens=True))
        self._space = ""
        return self._tools.get(name) or ArgumentTypes()

    def _write_arguments(self, text: str, *, closes: bool = False) -> None:
        assert self._call
        if text or closes:
            self._pieces.append(replace(self._call, arguments=text, closes=closes))

    def _write_prose(self, text: str) -> None:
        body = text.rstrip()
        if body:
            prose = self._space + body
            self._pieces.append(prose.lstrip() if self._call and not self._has_prose else prose)
            self._space, self._has_prose = "", True
        self._space += text[len(body) :]

    def _take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces
