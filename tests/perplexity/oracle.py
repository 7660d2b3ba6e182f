"""The windows and the figures, stated without the code under test."""

import numpy as np
import torch


def spans_by_token(length, context, stride):
    """For each scored token, the [start, end) of the window that scores it."""
    ends = [end for end in range(2, length + 1) if end == length or (end >= context and (end - context) % stride == 0)]
    own_ends = {token: min(end for end in ends if end > token) for token in range(1, length)}
    return {token: (max(0, end - context), end) for token, end in own_ends.items()}


def predictions(model, tokens, context, stride):
    """Row i has the logits that a transformers model gives for token i + 1."""
    spans = spans_by_token(len(tokens), context, stride)
    with torch.no_grad():
        logits = {span: model(torch.tensor([tokens[slice(*span)]])).logits[0] for span in set(spans.values())}
    return torch.stack([logits[span][token - span[0] - 1] for token, span in spans.items()]).double().numpy()


def normalised(logits):
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def losses(logits, tokens):
    return -normalised(logits)[np.arange(len(logits)), tokens[1:]]


def perplexity(logits, tokens):
    return np.exp(losses(logits, tokens).mean())


def divergence(reference, logits):
    p, q = normalised(reference), normalised(logits)
    return (np.exp(p) * (p - q)).sum(1).mean()
