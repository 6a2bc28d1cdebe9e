"""What `dtensor-cp plan` says about a step's memory, as JSON and as text."""

import sys
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from tqdm import tqdm

from dtensor_cp._cli import outputs
from dtensor_cp._cli.fit import search
from dtensor_cp._cli.fit.estimate import peak_memory
from dtensor_cp._cli.flags import first_line
from dtensor_cp.replay._plan import in_units
from dtensor_cp.replay._tracing.setup import Setup


def fit_document(setup: Setup, gpu_bytes: int | None, is_fixed: bool) -> dict[str, Any] | None:
    """None, after a warning, if the model cannot run on fake tensors."""
    if setup.config is not None and find_spec("transformers") is None:
        setup = replace(setup, config=None)
    try:
        return _document(setup, gpu_bytes, is_fixed)
    except Exception as error:  # a model may do anything, such as branch on an activation
        outputs.warn(
            f"there is no estimate of memory, since the step fails on fake tensors: "
            f"{first_line(error)}. Give the shape by flags to estimate a decoder like Llama."
        )
        return None


def _document(setup: Setup, gpu_bytes: int | None, is_fixed: bool) -> dict[str, Any]:
    own = peak_memory(setup)
    document = {
        "model": own.model,
        "memory_bytes": own.total,
        "memory": own.parts,
        "host_bytes": own.host,
    }
    if gpu_bytes is None:
        return document
    found = search.attempts(setup, own, gpu_bytes, is_fixed)
    tried = list(tqdm(found, "options tried", leave=False, disable=None, file=sys.stderr))
    return document | {
        "gpu_bytes": gpu_bytes,
        "fits": tried[0].fits,
        "needs": next((one.flags for one in tried if one.fits), None),
        "options": [
            {
                "flags": one.flags,
                "memory_bytes": one.memory.total,
                "host_bytes": one.memory.host,
                "fits": one.fits,
                "longest": one.longest,
            }
            for one in tried
        ],
    }


def fit_text(setup: Setup, document: dict[str, Any]) -> str:
    parts = ", ".join(f"{name} {in_units(n)}" for name, n in document["memory"].items() if n)
    lines = [
        f"An estimate, from a step of {document['model']} with AdamW on fake tensors",
        f"Peak memory of a rank: {in_units(document['memory_bytes'])} ({parts})",
    ]
    if host := document["host_bytes"]:
        lines.append(
            f"Pinned host memory: {in_units(host)} for each rank, "
            f"{in_units(host * setup.ranks_per_node)} in a node"
        )
    if "options" not in document:
        return "\n".join([*lines, "Add --gpu-memory to find the longest sequence that fits."])
    rows, before = [], 0
    for one in document["options"]:
        longest, is_most = one["longest"], one["longest"] == search.MOST_TOKENS // setup.batch
        rows.append(
            [
                " ".join(["+", *one["flags"][before:]]) if one["flags"] else "as given",
                in_units(one["memory_bytes"]),
                in_units(one["host_bytes"]),
                "yes" if one["fits"] else "no",
                "-" if longest is None else f"{longest:,}{' or more' * is_most}",
            ]
        )
        before = len(one["flags"])
    headers = [
        "options",
        "peak of\na rank",
        "its host\nmemory",
        "fits",
        "longest\nthat fits",
    ]
    return "\n\n".join(["\n".join(lines), outputs.table(rows, headers), _verdict(setup, document)])


def _verdict(setup: Setup, document: dict[str, Any]) -> str:
    room = f"{search.USABLE:.0%} of {in_units(document['gpu_bytes'])}"
    if (needs := document["needs"]) is None:
        return f"{setup.seq_len:,} tokens do not fit in {room}. Use more ranks or fewer tokens."
    how = f"with {' '.join(needs)}" if needs else "as given"
    return f"{setup.seq_len:,} tokens fit in {room} {how}."
