import pytest


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("NINFER_VRAM_BUDGET_MIB", "NINFER_CUDA_SYNC", "NINFER_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def config(tmp_path):
    """Writes a TOML file, away from the working directory."""

    def write(content):
        path = tmp_path / "ninfer.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
