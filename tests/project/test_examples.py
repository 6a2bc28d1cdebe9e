"""examples/train.py, against a loop on one process that takes each document alone."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DistributedSampler

from dtensor_cp.testing import on_processes
from tests.helpers.harness import TIMEOUT, TIMEOUT_S

transformers = pytest.importorskip("transformers")

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TEXTS = ["Ranks share a row. " * 3, "é", "", "Each document sees only itself. " * 4, "The end." * 9]
STEPS, SEQ_LEN, ROWS = 4, 41, 2  # the data fills six rows, so the last step starts an epoch


@pytest.fixture
def flags(tmp_path):
    files = [tmp_path / f"{i}.txt" for i in range(len(TEXTS))]
    for file, text in zip(files, TEXTS, strict=True):
        file.write_text(text, encoding="utf-8")
    sizes = "--steps", STEPS, "--seq-len", SEQ_LEN, "--save-every", 2
    return list(map(str, (*sizes, "--output", tmp_path / "run", "--data", *files)))


@pytest.fixture(scope="module")
def reference():
    """Each step's loss and gradient norm, and the trained model."""
    with torch.random.fork_rng():
        model = runpy.run_path(str(SCRIPT))["load_model"](None)
    tokens = torch.tensor([(i, byte) for i, text in enumerate(TEXTS) for byte in text.encode()])
    rows = tokens.split(SEQ_LEN)[: len(tokens) // SEQ_LEN]
    sampler, order = DistributedSampler(rows, 1, 0), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        order += sampler
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    figures = []
    for step in range(STEPS):
        batch = [rows[i].T for i in order[step * ROWS : (step + 1) * ROWS]]
        documents = [ids[owner == i] for owner, ids in batch for i in owner.unique()]
        logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in documents])
        loss = F.cross_entropy(logits, torch.cat([ids[1:] for ids in documents]))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        figures.append((step + 1, loss.item(), norm.item()))
    return torch.tensor(figures), model


def assert_trained(printed, folder, reference, first_step=0):
    figures, model = reference
    lines = re.findall(r"step (\d+): loss ([\d.]+), norm ([\d.]+)", printed)
    found = torch.tensor([list(map(float, line)) for line in lines])
    torch.testing.assert_close(found, figures[first_step:], rtol=1e-5, atol=0)
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "run" / "final")
    ids = torch.tensor([list(b"Ranks see a document.")])
    torch.testing.assert_close(saved(ids).logits, model(ids).logits, rtol=0, atol=1e-4)


def test_it_trains_as_one_process_under_torchrun(flags, reference, tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    done = subprocess.run(
        [sys.executable, *torchrun.split(), *meeting.split(), SCRIPT, *flags, "--batch-size=2"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert done.returncode == 0, done.stderr
    assert_trained(done.stdout, tmp_path, reference)


def train_on(world_size, flags):
    def train(mesh):
        script = runpy.run_path(str(SCRIPT))
        script["train"](script["parse_flags"](flags), "cpu")

    on_processes(world_size, train, timeout=TIMEOUT)


@pytest.mark.slow
def test_it_resumes_on_another_mesh_from_the_last_finished_checkpoint(
    flags, reference, tmp_path, capsys
):
    train_on(4, [*flags, "--cp=2", "--recompute"])
    assert_trained(capsys.readouterr().out, tmp_path, reference)
    (tmp_path / "run" / "step-00000004" / ".metadata").unlink()
    shutil.rmtree(tmp_path / "run" / "final")
    train_on(2, [*flags, "--cp=1"])
    assert_trained(capsys.readouterr().out, tmp_path, reference, first_step=2)
