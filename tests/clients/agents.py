"""How each coding agent is pointed at a server and started. The settings are those of docs/agents.md."""

import json
import os
import platform
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.chat.scripted import xml_call

PACKAGES = Path(__file__).parents[2] / "build/clients/node_modules"
PLATFORM = f"{sys.platform}-{'arm64' if platform.machine() in ('aarch64', 'arm64') else 'x64'}"
MODEL = "qwen3.8-27b"
WINDOW = 262_144
KEY = "dummy"
PATIENCE = 180


class ClaudeCode:
    program = f"@anthropic-ai/claude-code-{PLATFORM}/claude"
    arguments = ("--allowedTools=Bash,Write", "--print")
    route = "/v1/messages"

    def configure(self, url, home):
        return {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "ANTHROPIC_MODEL": MODEL,
            **{f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("HAIKU", "SONNET", "OPUS")},
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(WINDOW),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_TELEMETRY": "1",
        }

    def shell(self, command):
        return xml_call("Bash", command=command, timeout=30_000)

    def write(self, path, text):
        return xml_call("Write", file_path=str(path), content=text)


class Codex:
    program = f"@openai/codex-{PLATFORM}/vendor/*/bin/codex"
    arguments = ("exec", "--skip-git-repo-check", "--sandbox", "workspace-write")
    route = "/v1/responses"

    def configure(self, url, home):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(f"""
            model = "{MODEL}"
            model_provider = "ninfer"
            model_context_window = {WINDOW}
            show_raw_agent_reasoning = true
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features = {{ plugins = false, apps = false }}

            [model_providers.ninfer]
            name = "NInfer"
            base_url = "{url}/v1"
            wire_api = "responses"
            env_key = "NINFER_API_KEY"
        """)
        return {"NINFER_API_KEY": KEY}

    def shell(self, command):
        return xml_call("exec_command", cmd=command, yield_time_ms=30_000, login=False)

    def write(self, path, text):
        return self.shell(f"cat > {path.name} <<'END'\n{text}END")


class OpenCode:
    program = f"opencode-{PLATFORM}/bin/opencode"
    arguments = ("run", "--pure")
    route = "/v1/chat/completions"

    def configure(self, url, home):
        model = {"reasoning": True, "tool_call": True, "limit": {"context": WINDOW, "output": 32_768}}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
            "models": {MODEL: model},
        }
        settings = {
            "model": f"ninfer/{MODEL}",
            "autoupdate": False,
            "share": "disabled",
            "enabled_providers": ["ninfer"],
            "provider": {"ninfer": provider},
        }
        (home / ".config/opencode").mkdir(parents=True)
        (home / ".config/opencode/opencode.json").write_text(json.dumps(settings))
        return {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1"}

    def shell(self, command):
        return xml_call("bash", command=command, timeout=30_000)

    def write(self, path, text):
        return xml_call("write", filePath=str(path), content=text)


def run(agent, url, task, *, home, folder):
    """Gives the agent nothing of our environment, and leaves none of its processes behind."""
    [program] = PACKAGES.glob(agent.program)
    (home / "tmp").mkdir()
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))  # and never listens, so whatever goes by the proxy is refused
        proxy = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "all_proxy": proxy, "no_proxy": "127.0.0.1"}
        environment = {
            "HOME": str(home),
            "TMPDIR": str(home / "tmp"),
            "PATH": "/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            **agent.configure(url, home),
        }
        with subprocess.Popen(
            [program, *agent.arguments, task],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                printed, logged = process.communicate(timeout=PATIENCE)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(process.args, process.returncode, printed, logged)
