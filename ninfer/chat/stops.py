"""Cuts streamed text at the first stop string, without ever letting a part of one through."""

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""  # may yet turn out to begin a stop string
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        """The text that is now safe to show."""
        if not self._stops:
            return text
        text = self.held + text
        # The match that ends first wins, so that the result does not depend on how the text was split.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.held, self.matched = "", text[start:end]
            return text[:start]
        safe = next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in self._stops))
        self.held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """The text has ended, so what was held back begins no stop string."""
        held, self.held = self.held, ""
        return held
