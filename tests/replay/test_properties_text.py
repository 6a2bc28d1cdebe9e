"""Fuzzers for what reads users' text: the workload reader, and the command line's masks."""

import gzip
import re
import tempfile
from pathlib import Path

import torch
from hypothesis import event
from hypothesis import strategies as st

from dtensor_cp._cli.flags import UserError
from dtensor_cp._cli.mask_syntax import ParsedMask
from dtensor_cp.replay import Workload
from tests.helpers import mask_cases as cases
from tests.helpers.generated import generated, randoms

SAMPLES = [path.read_text() for path in sorted(Path(__file__).parents[2].glob("samples/*.csv"))]
NUMBERS = ["0", "1", "-1", "7", "1.5", "1e3", "1e-999", "nan", "9" * 19, "9" * 5000, "٣", "²"]
CELLS = [
    *NUMBERS,
    "1e999",
    *sorted({cell for text in SAMPLES for cell in re.split("[,\n]", text)}),
    *["m9", "m1: 1 / 2", "0*0", "1*99999999999", "(() ())", "((0 1) (1 0))", "block:0", "stride:3"],
    *['"', '"a\nb"', '" a "', '"None"', "'=1", "=1", "#", "\0", "\x1a", "\ufeff", "\r", "' 1"],
]


def damaged(text, rng, junk):
    lines = [line.split(",") for line in text.splitlines()]
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        line, other = rng.choice(lines), rng.choice(lines)
        at, new = rng.randrange(len(line)), rng.choice([junk, *rng.sample(CELLS, 4)])
        kind = rng.randrange(8)
        if kind == 0:
            lines.insert(rng.randrange(len(lines)), line[: rng.choice([at + 1, None])])
        elif kind == 1:
            line.insert(at, new)
        elif kind == 2:
            cut = rng.randint(0, len(line[at]))
            line[at] = line[at][:cut] + new + line[at][cut + 1 :]
        else:
            line[at] = other[at] if kind < 5 and at < len(other) else new
    text = rng.choice(["\n", "\r\n"]).join(map(rng.choice(",,;\t").join, lines))
    data = text.encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "latin-1"]), "replace")
    data = gzip.compress(data) if rng.random() < 0.1 else data
    cut = rng.randrange(len(data))
    return rng.choice([*[data] * 8, data[:cut], data[:cut] + rng.randbytes(1) + data[cut + 1 :]])


@generated(quick=200, long=4500, rng=randoms, junk=st.text(max_size=6))
def test_a_damaged_workload_is_refused_by_name_or_survives_saving(rng, junk):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "w.csv")
        path.write_bytes(damaged(rng.choice(SAMPLES), rng, junk))
        try:
            workload = Workload.load(path)
        except ValueError as error:
            assert type(error) is ValueError and str(error).startswith(str(path))
            assert str(error).isprintable() and len(str(error)) < 600
            return event("refused")
        workload.save(path)
        assert Workload.load(path).stages == workload.stages
    return event("read")


def written(rng, n, depth):
    """A mask's text, its dense form, and whether ``|`` is its outermost operator."""
    if depth and rng.random() < 0.7:
        sign, sides = rng.choice("&|"), [written(rng, n, depth - 1) for _ in range(2)]
        texts = (
            f"({text})" if (is_or and sign == "&") or rng.random() < 0.2 else text
            for text, _, is_or in sides
        )
        join = torch.logical_and if sign == "&" else torch.logical_or
        return sign.join(texts), join(sides[0][1], sides[1][1]), sign == "|"
    size, cuts = rng.randint(1, n + 1), [rng.randint(0, n) for _ in range(rng.randint(1, 2))]
    rows = [[cut, n - cut] for cut in cuts]
    listed = "/".join(f"{first},{second}" for first, second in rows)
    forms = {
        "causal": cases.causal(n),
        "full": cases.two_sided(n, n, n),
        f"window:{size}": cases.window(n, size),
        f"prefix:{size - 1}": cases.prefix(n, size - 1),
        f"documents:{listed}": cases.documents(rows),
        f"bidirectional:{listed}": cases.documents(rows, causal=False),
    }
    text = rng.choice(list(forms))
    return text, forms[text].dense, False


@generated(quick=200, long=3000, rng=randoms, n=st.integers(1, 9), junk=st.text(max_size=4))
def test_a_mask_means_what_it_says_and_a_typo_takes_one_line(rng, n, junk):
    text, dense, _ = written(rng, n, depth=3)
    text = re.sub("[&|():,/]", lambda sign: rng.choice(["{}", " {} "]).format(sign[0]), text)
    positions = (
        torch.arange(len(dense)).view(-1, 1, 1),
        0,
        torch.arange(n)[:, None],
        torch.arange(n),
    )
    assert torch.equal(ParsedMask(text).mask(*positions).expand_as(dense), dense)

    at, typo = rng.randint(0, len(text)), rng.choice([junk, *"&|():,/", rng.choice(NUMBERS)])
    try:
        ParsedMask(text[:at] + typo + text[at + rng.randrange(3) :])
    except UserError as error:
        assert str(error).startswith("--mask ") and str(error).isprintable()
        assert len(str(error)) < 600
