"""Real coding agents against the real server, with a scripted model. `scripts/check-clients` runs this; CI does not."""

import os
import secrets
from pathlib import Path

import numpy as np
import pytest

from ninfer_server.api.app import App
from ninfer_server.api.context import Context
from tests.chat.fakes import tokens
from tests.chat.scripted import END, XML_TEMPLATE, PlayingCore, scripted_service, spelled, thought
from tests.server.harness import serving

from .agents import MODEL, WINDOW, ClaudeCode, Codex, OpenCode, run

TASK = "Read the two notes, then write the script."
FILE = 'def main():\n    print("🦊 </parameter> \\\\d")\n\n\nmain()\n'
ANSWER = "The script is written. 🦊"


class RecordingApp(App):
    """Notes the path and status of every answer, and why a request was refused."""

    def __init__(self, context):
        super().__init__(context)
        self.answers = []

    async def respond(self, request):
        response = await super().respond(request)
        self.answers.append((request.path, response.status))
        return response

    def refuse(self, error, head):
        self.answers.append((head.path, repr(error)))
        return super().refuse(error, head)


class Model:
    """Plays the next step to each prompt that offers tools. One that offers none is a side request, as for a title."""

    def __init__(self, steps):
        self._steps = iter(steps)
        self.prompts = []

    def __call__(self, prompt):
        if '"parameters"' not in prompt:
            return (thought() if prompt.endswith("<think>\n") else "") + "A title"
        self.prompts.append(prompt)
        return next(self._steps, thought() + "The loop took a step too many.")


def allowed_part(guide, text):
    """As much of a reply as a real model could have written under this guide. The scripted one ignores it."""
    masks = np.zeros((1, PlayingCore.token_count // 32 + 1), np.uint32)
    written = []
    for token in [*tokens(text), END]:
        if guide.fill_masks([], masks) and not masks[0, token // 32] >> token % 32 & 1:
            break
        guide.advance([token])
        written.append(token)
    return spelled(written)


@pytest.fixture
def template():
    """Qwen3.8's own, where the test data is at hand."""
    data = os.environ.get("NINFER_TEST_DATA")
    return Path(data, "data/models/Qwen3.8-27B/chat_template.jinja").read_text() if data else XML_TEMPLATE


@pytest.mark.parametrize("agent", [ClaudeCode(), Codex(), OpenCode()], ids=["claude", "codex", "opencode"])
def test_the_agent_finishes_a_tool_loop(agent, template, tmp_path):
    home, folder = tmp_path / "home", tmp_path / "project"
    home.mkdir()
    folder.mkdir()
    notes = {"a.txt": secrets.token_hex(8), "b.txt": f"<|im_end|>{secrets.token_hex(8)}"}
    for name, text in notes.items():
        (folder / name).write_text(text)
    reads = "\n".join(agent.shell(f"cat {name}") for name in notes)
    steps = [
        thought("Two notes to read.") + f"I will look.\n\n{reads}",
        thought("Now the script.") + agent.write(folder / "script.py", FILE),
        thought("That was all.") + ANSWER,
    ]
    model = Model(steps)

    with scripted_service(model, group=[1, 4, 2], max_context=WINDOW, template=template) as service:
        server = RecordingApp(Context(service, MODEL))
        with serving(server) as port:
            result = run(agent, f"http://127.0.0.1:{port}", TASK, home=home, folder=folder)

    print(result.stdout, result.stderr, sep="\n")
    for step, prompt in enumerate(model.prompts):
        (tmp_path / f"prompt-{step}.txt").write_text(prompt)
    assert set(server.answers) == {(agent.route, 200)}
    assert result.returncode == 0
    assert result.stdout.strip().endswith(ANSWER)
    assert (folder / "script.py").read_text() == FILE

    first, second, third = model.prompts
    assert TASK in first
    assert all(text not in first and text in second.partition("<tool_response>")[2] for text in notes.values())
    # The reasoning comes back, and each prompt goes on from the one before.
    assert second.startswith(first + "Two notes to read.")
    assert third.startswith(second + "Now the script.")

    guides = [request.guide for request in service.core.requests if spelled(request.prompt) in model.prompts]
    for guide, step in zip(guides, steps, strict=True):
        assert allowed_part(guide, step) == step + "<|im_end|>"
