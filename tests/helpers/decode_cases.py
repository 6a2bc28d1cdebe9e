"""What the tests of decoding compare with: plain torch in fp64, with nothing split."""

import math
import sys
from contextlib import contextmanager

import torch


def merged(outs, lses, base=math.e):
    outs, lses = torch.stack(list(outs)).double(), torch.stack(list(lses)).double() * math.log(base)
    weights = lses.softmax(0).nan_to_num(0)[..., None]
    out = (outs.where(lses[..., None] > -math.inf, 0) * weights).sum(0)
    return out, lses.logsumexp(0) / math.log(base)


def attended(q, k, v, seen=None, scale=None, softcap=None, sinks=None):
    """``seen`` broadcasts to ``[batch, heads, queries, keys]``."""
    k, v = (t.double().repeat_interleave(q.size(1) // t.size(1), 1) for t in (k, v))
    scores = q.double() @ k.mT * (q.size(3) ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores if seen is None else scores.masked_fill(~seen, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*q.shape[:3], 1)], 3)
    return scores.softmax(3).nan_to_num(0)[..., : k.size(2)] @ v


def last_queries(queries, keys, window=None):
    """What the last tokens of a causal sequence see."""
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    return seen if window is None else seen.triu(keys - queries - window + 1)


@contextmanager
def collectives_run():
    """Lists this thread's collectives, each with the bytes of its first tensor."""
    calls = []

    # The threaded process group goes past dispatch modes, and a patch would reach every thread.
    def listen(frame, event, _):
        code = frame.f_code
        is_call = event == "call" and code.co_filename.endswith("distributed_c10d.py")
        if is_call and code.co_name.startswith(("all_", "reduce", "broadcast")):
            first = frame.f_locals[code.co_varnames[0]]
            calls.append((code.co_name, getattr(first, "nbytes", None)))

    sys.setprofile(listen)
    try:
        yield calls
    finally:
        sys.setprofile(None)
