"""The demo with a real model and packed text, through the GPU backends or their stand-ins."""

import json
from dataclasses import replace

import pytest

from dtensor_cp._cli.demo import command
from dtensor_cp._cli.demo.comparison import compare
from dtensor_cp._cli.main import main
from tests.helpers.stand_ins import DEVICE, HOPPER, run_in_the_interpreter, runs_kernels
from tests.kernels.test_gpu_backends import backends_on

pytestmark = pytest.mark.slow


def test_in_the_interpreter():
    run_in_the_interpreter(__file__, "-m", "slow")


def on_rank(task, job):
    with backends_on(HOPPER) as names:
        report = compare(task, job)
    return report and replace(report, notes=[*report.notes, *names])


@runs_kernels
def test_a_real_model_trains_on_packed_text(monkeypatch, capsys):
    monkeypatch.setattr(command, "_on_rank", on_rank)
    sizes = [
        "--seq-len",
        "2048" if DEVICE == "cuda" else "192",
        "--steps",
        "1",
        "--new-tokens",
        "2",
    ]
    assert main(["demo", "--model", "HuggingFaceTB/SmolLM2-135M", *sizes, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["matches"] and report["device"] == DEVICE and not report["gather_warnings"]
    assert {"The text is packed as 8 documents.", "flex"} <= set(report["notes"])
    with capsys.disabled():
        print(report["steps"], report["notes"])
