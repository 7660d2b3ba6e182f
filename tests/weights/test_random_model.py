import numpy as np
import pytest

from ninfer.weights import loader, random_model
from tests.models.forced import forced_logits
from tests.models.routing import watching_routers
from tests.models.selecting import watching_indexers


def logits_of(model, backend):
    rows = forced_logits(model, [list(range(100, 170))], chunks=[64], decoded=2, device=backend)
    return np.stack(list(rows.values()))


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "nvfp4", "int4", "int4-zeros", "int8", "mixed", "q4q5"])
def test_every_format_rounds_the_same_model_of_ordinary_logits(backend, format):
    exact, rounded = logits_of("random:tiny", backend), logits_of(f"random:tiny:{format}", backend)
    assert 0.5 < rounded.std() < 2
    assert 0.7 < np.corrcoef(exact.ravel(), rounded.ravel())[0, 1] < (0.99999 if format == "int8" else 0.9999)


def test_the_weights_do_not_depend_on_the_slab_size(backend, monkeypatch):
    whole = logits_of("random:tiny:mixed", backend)
    monkeypatch.setattr(loader, "STAGING_BYTES", 300_000)
    assert np.array_equal(logits_of("random:tiny:mixed", backend), whole)


def test_flash_stays_ordinary_and_spreads_its_choices_through_48_blocks(backend, monkeypatch):
    narrow = random_model.SHAPES["tiny-flash"]._replace(layers=48, experts=128, mlp=16)
    monkeypatch.setitem(random_model.SHAPES, "narrow", narrow)
    with watching_routers() as experts, watching_indexers() as blocks:
        assert 0.3 < logits_of("random:narrow:nvfp4", backend).std() < 2
    by_layer = np.array([experts[0, position] for position in range(70)]).swapaxes(0, 1)
    assert min(len(np.unique(chosen)) for chosen in by_layer) > 110  # 700 uniform draws reach 127
    for layer in blocks:  # equal scores would always select the first 8
        assert len({tuple(layer[0, position]) for position in range(60, 70)}) > 5


@pytest.mark.gpu
@pytest.mark.large
def test_activations_stay_ordinary_through_the_whole_27b():
    assert 0.5 < logits_of("random:qwen3.8-27b:nvfp4", 0).std() < 2
