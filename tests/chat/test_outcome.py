"""What a reply says about its constraint."""

from dataclasses import astuple

import pytest

from ninfer.chat.request import ChatOptions, ChatRequest, Constraint, ToolChoice

from .fakes import tokens, user
from .scripted import scripted_service, thought, xml_call

TOOLS = {"tools": [{"type": "function", "function": {"name": "read"}}]}
JSON = {"constraint": Constraint("json_object")}
CALL = xml_call("read", path="a")


@pytest.fixture(scope="module")
def service():
    with scripted_service(group=3) as service:
        yield service


@pytest.mark.parametrize(
    ("fields", "output", "cut", "expected"),
    [
        ({}, thought() + "Yes.", False, None),
        ({**TOOLS, "tool_choice": ToolChoice("none")}, thought() + "Yes.", False, None),
        (JSON, thought() + "{}", False, ("content", True, True)),
        (JSON, thought() + '{"a": 1}', True, ("content", True, False)),
        (JSON, thought() + '{"a": 1', True, ("content", False, False)),
        (JSON, thought(), True, ("undecided", False, False)),
        (JSON, "Hm", True, ("undecided", False, False)),
        ({"constraint": Constraint("regex", "a*")}, thought(), True, ("content", True, False)),
        (TOOLS, thought() + "Yes.", False, ("content", True, True)),
        (TOOLS, thought() + "Yes", True, ("content", True, False)),
        (TOOLS | JSON, thought() + CALL, False, ("tools", True, True)),
        (TOOLS, thought() + CALL, True, ("tools", True, False)),
        (TOOLS, thought() + CALL[:40], True, ("tools", False, False)),
        (TOOLS, thought() + CALL + "\n<tool_call>", True, ("tools", False, False)),
        ({**TOOLS, "tool_choice": ToolChoice("required")}, thought(), True, ("undecided", False, False)),
    ],
)
def test_the_branch_and_whether_it_is_complete_and_terminated(service, fields, output, cut, expected):
    service.core.script = output
    options = ChatOptions(max_tokens=len(tokens(output)) if cut else None)
    *_, last = service.stream(ChatRequest([user("Hi")], options=options, **fields))
    assert (last.reply.constraint and astuple(last.reply.constraint)) == expected
