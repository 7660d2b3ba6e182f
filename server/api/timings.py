"""llama.cpp's `timings` and `prompt_progress` objects, which many clients display."""

from ninfer.chat.reply import Progress, Reply


def timings(reply: Reply) -> dict[str, float]:
    result = {
        "cache_n": reply.cached_tokens,
        **_prompt(len(reply.prompt_ids) - reply.cached_tokens, reply.prompt_seconds),
        **_predicted(len(reply.output_ids), reply.decode_seconds),
    }
    if reply.draft_n:
        result |= {"draft_n": reply.draft_n, "draft_n_accepted": reply.draft_n_accepted}
    return result


def timings_so_far(progress: Progress) -> dict[str, float]:
    return {
        "cache_n": progress.cached_tokens,
        **_prompt(progress.prompt_read - progress.cached_tokens, progress.prompt_seconds),
        **_predicted(progress.output_tokens, progress.decode_seconds),
    }


def prompt_progress(progress: Progress) -> dict[str, int]:
    return {
        "total": progress.prompt_tokens,
        "cache": progress.cached_tokens,
        "processed": progress.prompt_read,
        "time_ms": round(1000 * progress.prompt_seconds),
    }


def _prompt(tokens: int, seconds: float) -> dict[str, float]:
    return _phase("prompt", tokens, tokens, seconds)


def _predicted(tokens: int, seconds: float) -> dict[str, float]:
    """Reading the prompt made the first token, so that one has no part in the rate."""
    return _phase("predicted", tokens, max(tokens - 1, 0), seconds)


def _phase(name: str, tokens: int, timed_tokens: int, seconds: float) -> dict[str, float]:
    rate = timed_tokens / seconds if seconds else 0.0
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 / rate if rate else 0.0,
        f"{name}_per_second": rate,
    }
