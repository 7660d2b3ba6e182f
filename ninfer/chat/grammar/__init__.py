"""Everything that restricts a reply's tokens: structured output, tool calls, the thinking budget, `min_tokens`."""

from .guides import Guides
from .turn import TurnGuide
from .wishes import Wishes

__all__ = ["Guides", "TurnGuide", "Wishes"]
