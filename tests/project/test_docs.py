"""The manual's examples run, its commands parse, its links resolve, and its messages exist.

A Python block runs on two ranks, in an empty folder, with "cuda" read as "cpu". The ranks are
processes, since examples use FSDP2, `record` and the default generator. A name that the block does
not define comes from the page's class in preludes.py, from a library, or from an earlier block.
"""

import ast
import builtins
import inspect
import os
import re
import shlex
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile

import pytest
import torch

from dtensor_cp import Profile
from dtensor_cp._cli.flags import UserError
from dtensor_cp._cli.main import build_parser
from dtensor_cp.testing._launch.local import LocalRanks
from tests.helpers import manual
from tests.helpers.harness import TIMEOUT
from tests.helpers.manual import PAGES, ROOT
from tests.helpers.preludes import BY_PAGE, Prelude, from_a_library

# Blocks that are compiled but not run: the page and a part of the block, and the reason.
ONLY_COMPILED = {
    ("fine-tuning.md", "from torchtitan"): "torchtitan is not among the test dependencies",
    ("fine-tuning.md", "DPOTrainer("): "it needs a model's files; test_trl_work.py runs the same",
}
EXAMPLES = [block for page in PAGES for block in manual.blocks(page, "python", "py")]
ALL_PAGES = sorted({*PAGES, *ROOT.glob("*.md"), *ROOT.glob("[et]*/README.md")})


def relative(page):
    return page.relative_to(ROOT).as_posix()


def is_listed(block, entry):
    return block.page.name == entry[0] and entry[1] in block.source


def names_in(tree):
    """Those that it reads, and those that it binds."""
    read, bound = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(ctx=ast.Load()):
                read.add(node.id)
            case ast.Name(id=name) | ast.arg(arg=name) | ast.ExceptHandler(name=name):
                bound.add(name)
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                bound.add(name)
            case ast.alias():
                bound.add(node.asname or node.name.partition(".")[0])
    return read, bound


def execute(block, prelude, names):
    tree = block.parsed()
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and node.value == "cuda":
            node.value = "cpu"
    read, bound = names_in(tree)
    for name in sorted(read - names.keys() - vars(builtins).keys()):
        if name in dir(prelude):
            names[name] = getattr(prelude, name)
        elif name not in bound and name not in names:
            names[name] = from_a_library(name) or from_an_earlier_block(name, block, prelude, names)
    exec(compile(tree, str(block.page), "exec"), names)


def from_an_earlier_block(name, block, prelude, names):
    for earlier in reversed(EXAMPLES[: EXAMPLES.index(block)]):
        if earlier.page == block.page and name in names_in(earlier.parsed())[1]:
            execute(earlier, prelude, names)
            if name in names:
                return names[name]
    raise NameError(
        f"The example at {block} uses `{name}`, which nothing defines. Define it there, or add a "
        "stand-in to tests/helpers/preludes.py. If it cannot run here, list it in ONLY_COMPILED."
    )


def run(block, world):
    prelude = BY_PAGE.get(block.page.name, Prelude)(world, block.source)
    names = {"__name__": "__main__"}
    execute(block, prelude, names)
    prelude.finish(names)
    for name, test in names.items():
        if name.startswith("test_") and "world_size" in inspect.signature(test).parameters:
            test(world_size=2)


def run_on_a_rank(block, world):
    torch.set_num_threads(1)
    size, rank = str(world.size()), str(world.get_rank())
    os.environ.update(RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)  # as torchrun does
    os.environ.update(MASTER_ADDR="127.0.0.1", HF_HUB_OFFLINE="1")
    run(block, world)


@pytest.fixture(scope="module")
def two_ranks():
    for name in ("transformers.modeling_utils", "transformers.trainer", "peft"):
        pytest.importorskip(name)  # so that the ranks start with them loaded
    with closing(LocalRanks(2, "cpu", TIMEOUT)) as processes:
        yield processes


@pytest.mark.parametrize("block", EXAMPLES, ids=str)
def test_an_example_runs(block, two_ranks, tmp_path, monkeypatch):
    compile(block.parsed(), str(block.page), "exec")
    if any(is_listed(block, entry) for entry in ONLY_COMPILED):
        return
    monkeypatch.chdir(tmp_path)
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    if re.search(r"on_processes\(|on_threads\(|@ranks\(", block.source):  # it starts its own
        run(block, None)
    else:
        two_ranks.call(partial(run_on_a_rank, block))


@pytest.mark.parametrize("entry", ONLY_COMPILED, ids=" ".join)
def test_each_exception_names_one_example(entry):
    assert sum(is_listed(block, entry) for block in EXAMPLES) == 1


def commands(source):
    """The arguments of each `dtensor-cp` and `-m dtensor_cp` in shell text."""
    for line in source.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = list(lexer) if re.search("dtensor[-_]cp", line) else []
        for i, word in enumerate(words):
            before = words[i - 1] if i else ";"
            starts = before in (";", "&&", "||", "|", "$") or re.match(r"\w+=", before)
            if (word == "dtensor-cp" and starts) or (before, word) == ("-m", "dtensor_cp"):
                yield list(takewhile(lambda word: word.strip("();<>|&"), words[i + 1 :]))


def test_commands_are_found_in_shell_text():
    text = """pip install dtensor-cp && X=1 dtensor-cp plan --mask 'a & b' \\
      --json > out  # dtensor-cp no
    torchrun -m dtensor_cp demo | less"""
    assert list(commands(text)) == [["plan", "--mask", "a & b", "--json"], ["demo"]]


@pytest.mark.parametrize("page", ALL_PAGES, ids=relative)
def test_the_commands_parse(page):
    for block in manual.blocks(page, "sh", "bash", "shell", "console"):
        for arguments in commands(block.source):
            try:
                with suppress(SystemExit):  # --help
                    build_parser().parse_args(arguments)
            except UserError as error:
                pytest.fail(f"{block}: dtensor-cp {shlex.join(arguments)}: {error}", pytrace=False)


@pytest.mark.parametrize("page", ALL_PAGES, ids=relative)
def test_the_links_resolve(page):
    broken = manual.broken_links(page.read_text(encoding="utf-8"), page)
    assert not broken, f"{relative(page)} links to files or headings that do not exist: {broken}"


def test_a_broken_link_is_found():
    text = "[a](api.md#glossary) [b](api.md#nothing) [`c`](none.md) [d](https://a.b) `e[0](f)`"
    text += ' <img src="plan.svg"> <img src="none.svg">'
    broken = manual.broken_links(text, ROOT / "docs/api.md")
    assert broken == ["api.md#nothing", "none.md", "none.svg"]


def test_the_manual_lists_each_field_of_a_profile():
    page = (ROOT / "docs/formats.md").read_text(encoding="utf-8")
    assert not [name for name in vars(Profile.typical("cpu")) if f"`{name}`" not in page]


def messages():
    """Every string in the package, with … for the fields of an f-string."""
    for path in (ROOT / "dtensor_cp").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.JoinedStr):
                yield "".join(v.value if isinstance(v, ast.Constant) else "…" for v in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_the_listed_errors_are_in_the_source():
    page = (ROOT / "docs/testing.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^\| (.+?) \|", page, re.M)) - {"Message"}
    source = "\n".join(messages()).replace("`", "")
    missing = [message for message in sorted(listed) if message not in source]
    assert listed and not missing, f"docs/testing.md quotes messages that have changed: {missing}"
