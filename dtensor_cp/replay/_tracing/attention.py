"""The rows of one attention call."""

from dtensor_cp._planning import cost
from dtensor_cp._planning.choice import choose
from dtensor_cp._planning.outline import Act, Outline, events, transposed
from dtensor_cp.masks._builtin import Builtin
from dtensor_cp.replay._tracing.rows import Rows
from dtensor_cp.replay._tracing.setup import Setup


def attention_rows(setup: Setup, mask: Builtin) -> tuple[Rows, Rows]:
    """Forward and backward."""
    forecast, tiles = setup.plan._forecast, mask.tiles(setup.seq_len, setup.seq_len)
    call = tiles, forecast.layout, forecast.layout, forecast.shape
    if setup.strategy == "auto":
        schedule = choose(*call, forecast.profile).schedule
    else:
        schedule = forecast.schedule(setup.strategy)
    outline = Outline(*call, schedule)
    by_shape = {one: cost.stage_work(outline, one, setup.profile) for one in set(outline.members)}
    work = [
        [seconds for group in zip(*members, strict=True) for seconds in group]
        for members in zip(*(by_shape[one] for one in outline.members), strict=True)
    ]
    forward, backward = (_pass(outline, work, setup.ranks, way) for way in (False, True))
    return forward, backward


def _pass(outline: Outline, work: list[list[float]], ranks: int, backward: bool) -> Rows:
    rows, started = Rows(ranks), {}
    label, scale = ("backward", cost.BACKWARD) if backward else ("forward", 1)
    swaps = list(map(transposed, reversed(outline.swaps))) if backward else outline.swaps
    for swap in swaps[:1]:
        rows.all_to_all(f"{label}.attention.to_heads", swap)
    returns = outline.token_bytes(max(outline.members), backward)[1] > 0
    for act, stage, returning in events(len(outline.stages), returns):
        if act is Act.WORK:
            rows.compute(f"{label}.attention", [scale * seconds for seconds in work[stage]])
        elif act is Act.START:
            name = f"{label}.attention.{'return' if returning else 'fetch'}"
            sizes = outline.rank_bytes(stage, backward, returning)
            started[stage, returning] = rows.all_to_all(name, sizes)
        else:
            rows.wait(started[stage, returning])
    for swap in swaps[1:]:
        rows.all_to_all(f"{label}.attention.to_tokens", swap)
    return rows
