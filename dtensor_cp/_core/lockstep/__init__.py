"""Finds ranks that are in different collectives, and makes all of them raise.

Note [Ranks in different collectives]
A backend matches collectives by their order alone. If one rank runs an extra one, NCCL hangs, and
gloo hangs or aborts the process. So each rank logs what it starts, with a running checksum, and the
n-th checksums of all ranks must be equal. A slow rank has fewer of them, which is no error.

Ranks on one machine post their checksums in shared memory, so the later of two sees a difference
before it starts the collective. Other ranks are compared by a thread, through the group's store,
once a rank has started nothing for a second. No message is added to a step that goes on.
"""
