"""``dtensor-cp demo``, run as a user runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dtensor_cp._cli.demo.report import ComparedStep, DemoReport, Generation
from dtensor_cp._cli.main import main

ROOT = Path(__file__).parents[2]
WORDS = "the quick brown fox jumps over a lazy dog"


@pytest.fixture
def run(tmp_path):
    """Runs the command in another folder, as if the packages in ``without`` were not installed."""

    def run(*args, without=(), runner=()):
        for package in without:
            (tmp_path / f"{package}.py").write_text(
                f"raise ModuleNotFoundError(\"No module named '{package}'\", name='{package}')"
            )
        return subprocess.run(
            [sys.executable, *runner, "-m", "dtensor_cp", *map(str, args)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])},
            capture_output=True,
            text=True,
            timeout=900,
        )

    return run


@pytest.fixture
def refusal(capfd):
    """The line that a mistake gets. In this process, which has Transformers imported already."""

    def refusal(*args):
        capfd.readouterr()
        assert main(list(map(str, args))) == 2
        stdout, stderr = capfd.readouterr()
        assert stdout == "" and stderr.count("\n") == 1
        return stderr

    return refusal


def saved_model(folder, architecture="gpt2", **settings):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: i for i, word in enumerate(["?", *WORDS.split()])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=len(vocabulary), max_position_embeddings=37, **sizes, **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model


def report_of(result, status=0):
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


@pytest.mark.parametrize("args", [["--help"], ["demo", "--help"]])
def test_help_shows_an_example_and_needs_no_torch(run, args):
    result = run(*args, without=["torch"])
    assert result.returncode == 0
    assert "examples:\n  dtensor-cp demo" in result.stdout


def test_the_built_in_model_trains_without_numpy(run):
    result = run("demo", "--seq-len", 101, "--steps", 2, without=["numpy", "transformers"])
    assert result.returncode == 0, result.stderr
    for part in ["2 ranks", "gradient error", "speed-up", "activations per rank", "No op had to"]:
        assert part in result.stdout
    assert "16 new tokens after a prompt of 85, the same as in one process" in result.stdout
    assert result.stdout.endswith("match one process (tolerance 1e-04).\n")
    assert "step 2 of 2" not in result.stderr  # no progress bar, since it is no terminal
    assert "numpy" not in result.stderr.lower()


def test_under_torchrun_the_command_joins_the_job(run):
    torchrun = (
        "-m torch.distributed.run --nproc-per-node 3 --local-addr 127.0.0.1 "
        "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    )
    report = report_of(run("demo", "--seq-len", 96, "--json", runner=torchrun.split()))
    assert (report["format_version"], report["ranks"], report["matches"]) == (1, 3, True)
    assert report["gradient_error"] < 1e-5
    assert report["steps"][-1]["loss"] < report["steps"][0]["loss"]
    generation = report["generation"]
    assert len(generation["tokens"]) == 16 and generation["tokens"] == generation["single_tokens"]
    assert 0.33 < generation["cache_bytes"] / generation["single_cache_bytes"] < 0.45
    assert 0.33 < report["activation_share"] < 0.4
    assert report["gather_warnings"] == []


def test_a_hugging_face_model_with_dropout_few_positions_and_a_short_text(run, tmp_path):
    saved_model(tmp_path / "model")
    (tmp_path / "text").write_bytes(f"{WORDS}\r\n".encode("utf-16"))
    report = report_of(run("demo", "--model", "model", "--text", "text", "--json"))
    assert report["matches"] and report["gradient_error"] < 1e-5
    assert (report["seq_len"], len(report["steps"]), report["gather_warnings"]) == (37, 2, [])
    generation = report["generation"]
    assert generation["prompt_tokens"] == 21 and generation["tokens"] == generation["single_tokens"]
    assert 0 < generation["cache_bytes"] < 0.75 * generation["single_cache_bytes"]
    for part in ["has 37 positions", "only 9 tokens; it is repeated", "Dropout is switched off"]:
        assert part in " ".join(report["notes"])


def test_gathers_and_a_failed_match_are_reported(run, tmp_path):
    # Its router sorts the tokens.
    sizes = {"num_key_value_heads": 1, "kv_channels": 8, "intermediate_size": 32}
    model = saved_model(tmp_path / "model", "jetmoe", **sizes)
    model.get_input_embeddings().weight.data.fill_(torch.nan)
    model.save_pretrained(tmp_path / "model")
    report = report_of(run("demo", "--model", "model", "--steps", 1, "--json"), status=1)
    assert not report["matches"] and report["gradient_error"] is None
    assert any("sort" in warning for warning in report["gather_warnings"])


@pytest.mark.parametrize(("loss_error", "gradient_error"), [(1e-3, 0), (0, 1e-3)])
def test_either_error_at_any_step_fails_the_match(loss_error, gradient_error):
    steps = [ComparedStep(1, 1, loss_error, gradient_error, 1, 2), ComparedStep(1, 1, 0, 0, 1, 2)]
    report = DemoReport(
        None, 1, None, 8, 2, "cpu", "gloo", 1, "", steps, 1, 2, ["cumsum needs"], []
    )
    assert not report.matches
    assert "GatherWarning: cumsum needs\nNO MATCH" in report.as_text()


def test_a_logit_error_fails_the_match_and_generated_text_stays_text():
    generation = Generation(7, [1], [2], "\x1b[2J\n", 1e-3, 1, 1, 1, 2)
    steps = [ComparedStep(1, 1, 0, 0, 1, 2)]
    report = DemoReport(None, 1, None, 8, 2, "cpu", "gloo", 1, "", steps, 1, 2, [], [], generation)
    assert not report.matches and "NO MATCH: in generation" in report.as_text()
    assert r"not the same as in one process: '\x1b[2J\n'" in report.as_text()


def test_without_transformers_the_install_command_is_named(run):
    result = run("demo", "--model", "some/model", without=["transformers", "torch"])
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert 'pip install ".[transformers]"' in result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "required: COMMAND"),
        ("train", "invalid choice"),
        ("demo --nproc 0", "--nproc: needs a whole number from 1 up"),
        ("demo --steps two", "--steps: needs a whole number"),
        ("demo --seq-len 1", "--seq-len: needs a whole number from 2 up"),
        ("demo --new-tokens -1", "--new-tokens: needs a whole number from 0 up"),
        ("demo --seq 8", "unrecognized arguments"),
        ("demo --text missing.txt", "cannot read 'missing.txt'"),
        ("demo --text .", "cannot read '.'"),
    ],
)
def test_bad_flags(refusal, args, message):
    assert message in refusal(*args.split())


def test_nproc_must_agree_with_torchrun(refusal, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "this job has 4 ranks" in refusal("demo", "--nproc", 2)


def test_bad_models(refusal, tmp_path):
    pytest.importorskip("transformers")
    assert "is not a folder" in refusal("demo", "--model", tmp_path / "missing")
    assert "cannot load the model" in refusal("demo", "--model", "not/a/hub/name")
    assert "no config.json" in refusal("demo", "--model", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    assert "is a vit model" in refusal("demo", "--model", tmp_path)
    saved_model(tmp_path)
    assert "Use --seq-len 37 or less" in refusal("demo", "--model", tmp_path, "--seq-len", 38)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in refusal("demo", "--model", tmp_path)


def test_pickled_weights_are_refused(refusal, tmp_path):
    torch.save(saved_model(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert "safetensors" in refusal("demo", "--model", tmp_path)
    index = {"weight_map": {"lm_head.weight": "pytorch_model.bin"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "safetensors" in refusal("demo", "--model", tmp_path)


def test_a_model_s_own_code_is_not_run(refusal, tmp_path):
    pytest.importorskip("transformers")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "cannot load the model" in refusal("demo", "--model", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_smollm2_matches_on_2048_tokens_with_half_the_activations(run):
    report = report_of(run("demo", "--model", "HuggingFaceTB/SmolLM2-135M", "--steps", 1, "--json"))
    assert report["matches"] and report["seq_len"] == 2048
    assert report["gather_warnings"] == []
    assert not any("repeated" in note for note in report["notes"])
    assert report["activation_share"] <= 0.58
