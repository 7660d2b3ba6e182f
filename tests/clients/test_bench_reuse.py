import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/bench-reuse"
SMALL = "random:tiny --device cpu --spec none --max-context 2048 --cached-tokens 300 --messages 6 --new-tokens 60"


def test_each_tier_serves_its_turn(tmp_path):
    flags = f"{SMALL} --max-concurrency 1 --runs 1 --host-cache-capacity 256MiB --disk-cache {tmp_path} --json"
    result = subprocess.run([sys.executable, SCRIPT, *flags.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    device, host, disk = rows = json.loads(result.stdout)["results"]
    assert [row["tier"] for row in rows] == ["device", "host", "disk"]
    assert all(row["cached_tokens"] >= 300 and 50 <= row["new_tokens"] <= 100 for row in rows)
    assert device["bytes_read"] == 0 < host["bytes_read"] <= disk["bytes_read"]
    assert "read_milliseconds" in disk
    assert not any(tmp_path.iterdir())
