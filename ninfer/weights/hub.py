"""Fetches from the Hugging Face hub only what a model needs. What is in the cache works offline."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from ..errors import ModelError
from .files import INDEX, shard_names

_DESCRIPTIONS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX,
]


def fetch_descriptions(repository: str) -> Path:
    """Everything but the weights, so that an unusable model is refused before the long download."""
    with _reporting(f"{repository} is not a folder, and cannot be fetched from the hub"), disable_progress_bars():
        return Path(snapshot_download(repository, allow_patterns=_DESCRIPTIONS))


def fetch_weights(repository: str, snapshot: Path) -> None:
    for shard in shard_names(snapshot):
        with _reporting(f"cannot fetch {shard} of {repository}"):
            hf_hub_download(repository, shard, revision=snapshot.name)  # a snapshot is named after its commit


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client passes on the errors of several HTTP and storage libraries
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"{failure}: {reason}") from error
