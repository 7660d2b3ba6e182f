import numpy as np
import pytest

from ninfer.weights import loader
from tests.models.forced import forced_logits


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


@pytest.mark.gpu
@pytest.mark.large
def test_activations_stay_ordinary_through_the_whole_27b():
    assert 0.5 < logits_of("random:qwen3.8-27b:nvfp4", 0).std() < 2
