"""Prompts with pictures for the tests of Core, and a record of what the engine does with them."""

import hashlib
from concurrent.futures import Future

import numpy as np

from ninfer.engine.request import MediaItem, TokenRequest
from ninfer.engine.runner import Runner


class Shown:
    """An image or a video. `decodes` has the futures that it gave out, which are left undone if it is slow."""

    def __init__(self, pixels, *, slow=False):
        self.pixels, self.is_slow, self.decodes = pixels, slow, []

    @classmethod
    def noise(cls, rows, columns, seed=0, pictures=None, **keywords):
        """Sides are in tokens. With `pictures`, it is a video."""
        shape = (pictures or 1, 2 if pictures else 1, 2 * rows, 2 * columns, 3)
        return cls(
            np.random.default_rng(seed).integers(0, 256, shape, np.uint8).repeat(16, 2).repeat(16, 3), **keywords
        )

    def decode(self):
        self.decodes.append(future := Future())
        if not self.is_slow:
            future.set_result(self.pixels)
        return future


def showing(parts, tokens, pads=(0, 1), **fields):
    """A request whose parts are a `Shown`, a list of tokens, or a number of random tokens below `tokens`."""
    rng, prompt, media = np.random.default_rng(0), [], []
    for part in parts:
        if not isinstance(part, Shown):
            prompt += rng.integers(tokens, size=part).tolist() if isinstance(part, int) else part
            continue
        count, frames, height, width, _ = part.pixels.shape
        starts = []
        for _ in range(count):
            prompt += rng.integers(tokens, size=3 * (frames > 1)).tolist()  # a video's timestamp
            starts.append(len(prompt))
            prompt += [pads[frames > 1]] * (height * width // 1024)
        digest = hashlib.sha256(part.pixels).digest()
        media.append(MediaItem(digest, (count, height // 16, width // 16), starts, part.decode))
    return TokenRequest(prompt, media=media, **fields)


class Watch:
    """`steps` has "encode", "prefill" or "decode" for each. `after` is called with the workspace and the step."""

    def __init__(self, monkeypatch, after=lambda workspace, step: None):
        self.steps, self.encoded_pictures, launch = [], 0, Runner.launch

        def spy(runner, step):
            self.steps.append("encode" if step.encoding else "decode" if step.decode else "prefill")
            self.encoded_pictures += len(step.encoding.pixels) if step.encoding else 0
            launch(runner, step)
            after(runner._workspace, step)

        monkeypatch.setattr(Runner, "launch", spy)
