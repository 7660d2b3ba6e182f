"""Collects the parts of a reply: as deltas while they are new, and as a whole at the end."""

from dataclasses import replace

from .reply import CallDelta, Delta, Logprob, ToolCall


class Transcript:
    def __init__(self) -> None:
        self.logprobs: list[Logprob] = []
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[list[CallDelta]] = []
        self._new: list[Delta] = [Delta()]

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def content(self) -> str:
        return "".join(self._content)

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(
            ToolCall(
                id=parts[0].id,
                name=parts[0].name,
                arguments="".join(part.arguments for part in parts),
                complete=parts[-1].closes,
            )
            for parts in self._calls
        )

    def add_reasoning(self, text: str) -> None:
        if text:
            self._reasoning.append(text)
            self._new[-1] = replace(self._new[-1], reasoning=self._new[-1].reasoning + text)

    def add_content(self, text: str) -> None:
        if text:
            self._content.append(text)
            if self._new[-1].calls:  # a delta's content comes before its calls
                self._new.append(Delta())
            self._new[-1] = replace(self._new[-1], content=self._new[-1].content + text)

    def add_call(self, part: CallDelta) -> None:
        if part.opens:
            self._calls.append([])
        self._calls[-1].append(part)
        calls = [*self._new[-1].calls]
        if calls and not part.opens:
            last = calls.pop()
            part = replace(last, arguments=last.arguments + part.arguments, closes=part.closes)
        self._new[-1] = replace(self._new[-1], calls=(*calls, part))

    def add_logprob(self, logprob: Logprob) -> None:
        self.logprobs.append(logprob)
        self._new[-1] = replace(self._new[-1], logprobs=(*self._new[-1].logprobs, logprob))

    def take(self) -> list[Delta]:
        """What is new: at least one delta, which may be empty."""
        new, self._new = self._new, [Delta()]
        return new
