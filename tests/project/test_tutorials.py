"""The notebooks run from top to bottom, and their saved outputs are fit to publish."""

import json
import os
import re
import socket
import sys
import tempfile

import pytest

from tests.helpers import manual
from tests.helpers.harness import TIMEOUT_S
from tests.helpers.manual import ROOT

NOTEBOOKS = sorted((ROOT / "tutorials").glob("*.ipynb"))
LOCAL_PATH = r"(?<![\w<.:/])/(home|Users|root|tmp|var|opt|usr|mnt|work)\b|\b[A-Z]:\\|site-packages"
# Text that is replaced before a run, to save time.
SMALLER = {
    "1_one_line": ("SEQ_LEN = 4095", "SEQ_LEN = 255"),
    "6_cluster_sizing": ("sizes = [4, 8, 16]", "sizes = [4, 16]"),
    "7_trl": ("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny"),
}
SLOW = {"7_trl": pytest.mark.slow, "8_video": pytest.mark.slow}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    return [cell for cell in notebook["cells"] if cell["cell_type"] == kind]


def source(path, kind):
    return "\n".join("".join(cell["source"]) for cell in cells(path, kind))


def outputs(code_cells):
    return [output for cell in code_cells for output in cell.get("outputs", ())]


def has_a_picture(code_cells):
    kinds = (kind for output in outputs(code_cells) for kind in output.get("data", ()))
    return any(kind.startswith("image/") for kind in kinds)


@pytest.mark.parametrize(
    "path", [pytest.param(path, id=path.stem, marks=SLOW.get(path.stem, ())) for path in NOTEBOOKS]
)
def test_it_runs(path, tmp_path):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    pytest.importorskip("ipykernel")
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    text = path.read_text(encoding="utf-8")
    full, small = SMALLER.get(path.stem, ("", ""))
    assert full in text, "Update SMALLER."
    if small == "tiny":
        pytest.importorskip("tests.helpers.trl_trainers").save_tiny_model(tmp_path / small)
    notebook = nbformat.reads(text.replace(full, small), as_version=4)
    nbformat.validate(notebook)
    settings = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "IPYTHONDIR": str(tmp_path)}
    with tempfile.TemporaryDirectory() as sockets:  # a socket's path must be short
        local = {} if sys.platform == "win32" else {"transport": "ipc", "ip": f"{sockets}/kernel"}
        # With no folders to search, the kernel is this Python, whatever others are installed.
        kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **local)
        client = nbclient.NotebookClient(notebook, km=kernel, timeout=TIMEOUT_S)
        client.execute(cwd=str(tmp_path), env={**os.environ, **settings}, cleanup_kc=True)
    assert has_a_picture(notebook.cells)
    assert not any("GatherWarning" in output.get("text", "") for output in outputs(notebook.cells))


@each_notebook
def test_its_outputs_are_those_of_one_clean_run(path):
    code = cells(path, "code")
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    assert has_a_picture(code) and path.stat().st_size < 200_000
    for output in outputs(code):
        assert output["output_type"] != "error" and output.get("name") != "stderr", output


@each_notebook
def test_it_names_no_local_path_or_host(path):
    text = re.sub(r'"image/png": "[^"]*"', "", path.read_text(encoding="utf-8"))
    assert not re.search(LOCAL_PATH, text.replace("\\n", "\n").replace("\\\\", "\\"))
    assert (
        len(socket.gethostname()) < 8 or socket.gethostname() not in text
    )  # a short one is a word


@each_notebook
def test_it_uses_public_names_and_its_links_resolve(path):
    assert not re.search(r"\._[a-z]|import _", source(path, "code"))
    assert not manual.broken_links(source(path, "markdown"), path)


def test_the_index_lists_every_notebook():
    index = (ROOT / "tutorials/README.md").read_text(encoding="utf-8")
    assert NOTEBOOKS and re.findall(r"\]\((\w+\.ipynb)\)", index) == [p.name for p in NOTEBOOKS]
