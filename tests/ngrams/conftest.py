"""A small Flash-Next whose attention sees only 20 tokens, so that every context here is far past that budget."""

from types import SimpleNamespace

import pytest

from ninfer.ngrams.fetcher import Fetcher


@pytest.fixture(scope="session")
def flash(tmp_path_factory):
    """Its table has two planes, and is so large that a prompt leaves most blocks unread."""
    from tests.models.flash import FLASH, publish_flash, publish_flash_mtp

    folder, config = tmp_path_factory.mktemp("flash"), FLASH | {"ngram_vocab_size_base": 20_000}
    publish_flash(folder, config, table="nvfp4")
    publish_flash_mtp(folder, config)
    return SimpleNamespace(folder=folder, config=config, separator=config["eos_token_id"])


@pytest.fixture
def late_posts(monkeypatch):
    """No post is seen until everything has been read ahead that may be."""
    await_post = Fetcher._await_post

    def unhurried(fetcher, turn):
        while fetcher._read_some_ahead():
            pass
        return await_post(fetcher, turn)

    monkeypatch.setattr(Fetcher, "_await_post", unhurried)
