"""llama.cpp's `timings` object, which many clients display."""

from ninfer.chat.reply import Reply


def timings(reply: Reply) -> dict[str, float]:
    result: dict[str, float] = {"cache_n": reply.cached_tokens}
    for phase, tokens, seconds, rate in (
        ("prompt", len(reply.prompt_ids) - reply.cached_tokens, reply.prompt_seconds, reply.prompt_rate),
        ("predicted", len(reply.output_ids), reply.decode_seconds, reply.decode_rate),
    ):
        result[f"{phase}_n"] = tokens
        result[f"{phase}_ms"] = 1000 * seconds
        result[f"{phase}_per_token_ms"] = 1000 / rate if rate else 0.0
        result[f"{phase}_per_second"] = rate
    if reply.draft_n:
        result |= {"draft_n": reply.draft_n, "draft_n_accepted": reply.draft_n_accepted}
    return result
