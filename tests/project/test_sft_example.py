"""examples/sft.py on a tiny model, against the same script on one process."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.helpers.harness import TIMEOUT_S
from tests.helpers.manual import ROOT
from tests.project.test_examples import LOOPBACK

pytest.importorskip("trl")

from transformers import AutoModelForCausalLM

from tests.helpers.trl_trainers import save_tiny_model, text

pytestmark = pytest.mark.slow


def test_it_trains_and_resumes_as_one_process_under_torchrun(tmp_path):
    save_tiny_model(tmp_path / "tiny")
    files = [tmp_path / f"{i}.txt" for i in range(5)]
    for i, file in enumerate(files):
        file.write_text(text(i, 9 + 17 * i), encoding="utf-8")

    def run(ranks, options=""):
        output = tmp_path / f"on-{ranks}"
        torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1"
        meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
        flags = f"--model tiny --seq-len 41 --steps 4 --save-every 2 --lr 1e-2 {options}"
        script = [ROOT / "examples/sft.py", *flags.split(), "--output", output, "--data", *files]
        settings = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": LOOPBACK, "CI": "1"}
        done = subprocess.run(
            [sys.executable, *torchrun.split(), *meeting.split(), *script],
            env={**os.environ, **settings, "HF_HUB_OFFLINE": "1"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT_S,
        )
        assert done.returncode == 0 and "GatherWarning" not in done.stderr, done.stderr
        last = output / "checkpoint-4"
        assert (last / "pytorch_model_fsdp.bin").exists() == (ranks > 1)
        logs = json.loads((last / "trainer_state.json").read_text())["log_history"]
        weights = AutoModelForCausalLM.from_pretrained(output / "final").state_dict()
        for folder in (last, output / "final"):
            shutil.rmtree(folder)
        return [[log["loss"], log["grad_norm"]] for log in logs], weights

    expected = run(1)
    for options in ("", "--tile-tokens 8 --offload"):  # the second run resumes from the second step
        torch.testing.assert_close(run(2, options), expected, rtol=1e-4, atol=1e-4)
