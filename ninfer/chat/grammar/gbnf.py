"""GBNF to Lark, by llguidance's converter, less its departures from llama.cpp's reading."""

from llguidance import gbnf_to_lark as converter

from .lark import UnusableError

MAX_RULES = 1000  # the converter's time grows with the square


class _Parser(converter.GrammarParser):
    def _parse_char(self, pos: converter.Position) -> tuple[str, converter.Position]:
        """The converter drops the leading zeros of a code point, which Lark then cannot read."""
        spelling, after = super()._parse_char(pos)
        if spelling[:2] in (r"\u", r"\U"):
            point = int(spelling[2:] or "0", 16)
            spelling = chr(point) if point > 0xFFFF else rf"\u{point:04x}"
        return spelling, after


def gbnf_rules(source: str) -> str:
    try:
        rules = _Parser().parse(source)
        if len(rules) > MAX_RULES:
            raise ValueError(f"it has more than {MAX_RULES} rules")
        converter.resolve(rules)
        for rule in rules.values():
            rule.comment = ""
            _let_dots_match_newlines(rule)
        root = rules.pop("start")
        lines = [str(rule) for rule in rules.values()]
        if not root.alternatives.is_terminal():
            return "\n".join([str(root), *lines])
        # A lexeme takes all that it can, so `[a-z]+ "s"` could never end as two of them. As one it is exact.
        name = "ROOT" + "_" * max(map(len, rules), default=0)
        return "\n".join([f"start: {name}", f"{name}: {root.alternatives.top_str()}", *lines])
    except RecursionError:
        raise UnusableError("it is nested too deeply") from None
    except Exception as error:  # the converter raises nothing narrower
        raise UnusableError.from_complaint(str(error)) from None


def _let_dots_match_newlines(node: converter.ASTNode) -> None:
    if isinstance(node, converter.RegexNode) and node.rx == ".":
        node.rx = "(?s:.)"
    for child in node.children():
        _let_dots_match_newlines(child)
