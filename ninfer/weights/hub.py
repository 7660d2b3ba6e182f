"""Fetches from the Hugging Face hub only what a model needs. What is in the cache works offline."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from ..errors import ModelError
from .artifact.container import Artifact
from .files import INDEX, SINGLE_FILE, shard_names

_DESCRIPTIONS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "LICENSE",  # which a converted copy must carry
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


def file_names(repository: str, snapshot: Path) -> list[str]:
    """Enough of them to tell what kind of model it is. Offline, they are those in the cache."""
    cached = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
    if INDEX not in cached and SINGLE_FILE not in cached:
        with suppress(ModelError), _reporting(f"cannot list {repository}"):
            return list_repo_files(repository, revision=snapshot.name)
    return cached


def fetch_artifact(repository: str, name: str) -> Artifact:
    """With its continuations, from the same commit."""
    with _reporting(f"cannot fetch {name} of {repository}"):
        path = Path(hf_hub_download(repository, name))
    artifact, entry = Artifact.open(path), PurePosixPath(name)
    commit = path.parents[len(entry.parts) - 1].name
    for continuation in artifact.paths[1:]:
        with _reporting(f"cannot fetch {continuation.name} of {repository}"):
            hf_hub_download(repository, str(entry.with_name(continuation.name)), revision=commit)
    return artifact


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client passes on the errors of several HTTP and storage libraries
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"{failure}: {reason}") from error
