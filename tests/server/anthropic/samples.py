"""Requests in the shape that Claude Code sends."""

from base64 import b64encode


def text(words):
    return {"type": "text", "text": words}


def tool(name, properties, **extra):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"name": name, "description": f"About {name}.", "input_schema": schema, **extra}


def use(id, name, **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def result(id, content, **extra):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **extra}


def assistant(content):
    return {"role": "assistant", "content": content}


CACHED = {"cache_control": {"type": "ephemeral"}}


def image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": b64encode(data).decode()}}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
READ = tool("Read", {"file_path": {"type": "string"}, "limit": {"type": "integer", "maximum": 9007199254740991}})
SEARCH = tool("ToolSearch", {"query": {"type": "string"}})
FETCH = tool("Fetch", {"url": {"type": "string", "format": "uri"}}, defer_loading=True)
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
REFERENCE = {"type": "tool_reference", "tool_name": "Fetch"}

CLAUDE_CODE = {
    "model": "claude-any",
    "max_tokens": 32000,
    "system": [text("x-anthropic-billing-header: cc_version=2.1; cch=1f;"), text("Be useful.") | CACHED],
    "tools": [READ, FETCH, WEB_SEARCH, SEARCH],
    "metadata": {"user_id": "someone"},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"effort": "high"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "messages": [
        {"role": "user", "content": [text("A reminder."), text("Look around.") | CACHED]},
        {"role": "system", "content": [text("Today is Friday.")]},
        assistant(
            [
                {"type": "thinking", "thinking": "Find a tool.", "signature": "foreign"},
                text("Looking."),
                use("toolu_1", "ToolSearch", query="fetch"),
                use("toolu_2", "Read", file_path="a.png"),
            ]
        ),
        {"role": "user", "content": [result("toolu_2", [IMAGE], is_error=True), result("toolu_1", [REFERENCE])]},
    ],
}
