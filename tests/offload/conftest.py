"""A mixture of four layers, whose second has larger experts than the others."""

from functools import cache, partial
from types import SimpleNamespace

import pytest

from ninfer.backend.device import Device
from ninfer.engine import startup
from ninfer.engine.options import EngineOptions
from ninfer.weights.source import open_source


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    from tests.models.published import fp8_per_channel, loaded_model, nvfp4_modelopt, publish
    from tests.models.published_drafters import publish_mtp
    from tests.models.test_mixture_logits import MIXTURE

    folder = tmp_path_factory.mktemp("offloaded")
    values = publish(folder, MIXTURE, [(r"1\.mlp\.experts\.", fp8_per_channel), (r"experts\.", nvfp4_modelopt)])
    publish_mtp(folder, MIXTURE)
    oracles = cache(partial(loaded_model, MIXTURE, values))
    return SimpleNamespace(folder=folder, oracles=oracles, tokens=MIXTURE["vocab_size"])


@pytest.fixture(scope="session")
def sizes(mixture, backend):
    """Of the experts in this backend's layout."""
    with Device(backend) as device:
        options = EngineOptions(expert_cache=0, max_context=64, spec="none")
        store = startup.plan_model(device, open_source(str(mixture.folder)), options, None)[0].experts.store
    assert len(set(store.expert_bytes)) == 2
    return SimpleNamespace(slot=max(store.expert_bytes), whole=store.host_bytes, least_on_host=store.least_host_bytes)
