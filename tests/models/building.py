from ninfer.backend.device import Device
from ninfer.models.architectures import builder_for
from ninfer.models.config import Config
from ninfer.weights.loader import Loader


def build(config, checkpoint, quantize=None):
    """The model and its loader, with nothing allocated or loaded."""
    config = Config.of_text_model(config)
    with Device("cpu") as device:
        loader = Loader(device, checkpoint, quantize)
        return builder_for(config)(config, loader), loader
