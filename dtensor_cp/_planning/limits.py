"""The largest problems that the planner takes."""

from dtensor_cp.masks._builtin import MAX_TOKENS, checked_int

MAX_RANKS = 2048
# A bare mask_mod is evaluated at every pair of tokens.
MAX_SEARCHED_TOKENS = 2**21


def checked_sizes(seq_len: int, world_size: int) -> tuple[int, int]:
    seq_len = checked_int(seq_len, "seq_len", 0)
    world_size = checked_int(world_size, "world_size", 1)
    if seq_len > MAX_TOKENS:
        raise ValueError(
            f"A plan covers at most {MAX_TOKENS:,} tokens, but the sequence has {seq_len:,}. Give "
            "the length of one sequence, not that of the batch."
        )
    if world_size > MAX_RANKS:
        raise ValueError(
            f"A plan covers at most {MAX_RANKS:,} ranks, but got {world_size:,}. Count only the "
            "ranks that share one sequence, not the whole job."
        )
    return seq_len, world_size


def check_searched(seq_len: int) -> None:
    if seq_len > MAX_SEARCHED_TOKENS:
        raise ValueError(
            f"A plan for a bare mask_mod covers at most {MAX_SEARCHED_TOKENS:,} tokens, but the "
            f"sequence has {seq_len:,}. Pass a mask from dtensor_cp.masks, or a BlockMask."
        )
