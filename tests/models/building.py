from contextlib import contextmanager

from ninfer.backend.device import Device
from ninfer.models.architectures import builder_for
from ninfer.models.config import Config
from ninfer.weights.loader import Loader


@contextmanager
def building(config, checkpoint, quantize=None):
    """The model and its loader, with nothing allocated or loaded, while more can be added."""
    config = Config.of_text_model(config)
    with Device("cpu") as device:
        loader = Loader(device, checkpoint, quantize)
        yield builder_for(config)(config, loader), loader


def build(config, checkpoint, quantize=None):
    with building(config, checkpoint, quantize) as built:
        return built
