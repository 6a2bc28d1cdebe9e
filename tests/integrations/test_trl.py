"""TRL's trainers on context groups, against the same trainers without them."""

import importlib
import random
import tempfile
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dtensor_cp import GatherWarning, parallelize_trainer
from dtensor_cp._tensor.sharded import Sharded
from dtensor_cp.testing import on_processes
from tests.helpers.harness import ProcessTest, assert_matches

trl = pytest.importorskip("trl")

import datasets  # noqa: E402
import peft  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402
from trl import GRPOTrainer, RLOOTrainer  # noqa: E402

from tests.helpers.families import VOCABULARY, tiny  # noqa: E402
from tests.helpers.stacks.life_cycle import common_folder  # noqa: E402
from tests.helpers.trainers import context_mesh, fsdp_on_cpus, job  # noqa: E402

WORDS = ["<pad>", "<bos>", "<eos>", *(f"w{i}" for i in range(VOCABULARY - 3))]
TIMES = "time", "second", "flos"


def tokenizer():
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    )


def llama(task="CausalLM", **options):
    return tiny("llama", task, **{"initializer_range": 0.2} | options)


def lora():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def text(start, length):
    return " " + " ".join(WORDS[3 + start : 3 + start + length])


def prompts(count=16):
    return datasets.Dataset.from_list([{"prompt": text(i, 12 + i % 5)} for i in range(count)])


def reward(completions, **_):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


def build(kind, model, folder=None, parts=None, **settings):
    defaults = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    defaults |= {"disable_tqdm": True, "logging_steps": 1, "max_steps": 3}
    defaults |= {"optim": "sgd", "learning_rate": 0.1}
    package = importlib.import_module(kind.__module__.rpartition(".")[0])
    config = getattr(package, kind.__name__.replace("Trainer", "Config"))
    args = config(folder or tempfile.gettempdir(), **defaults | settings)
    trainer = kind(model=model, args=args, processing_class=tokenizer(), **parts)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def on_policy(kind, rows, model=llama, parts=None, **settings):
    defaults = {"gradient_accumulation_steps": 2, "num_generations": 2, "beta": 0.0}
    defaults |= {"max_completion_length": 4, "per_device_train_batch_size": rows}
    parts = {"reward_funcs": reward, "train_dataset": prompts()} | (parts or {})
    return build(kind, model(), parts=parts, **defaults | settings)


def with_a_seed_for_each_row(trainer):
    """Then what is sampled does not depend on how the rows are dealt to processes."""
    stock = trainer._generate_single_turn

    def generate(prompt_ids, *args):
        first, rows = trainer.accelerator.process_index * len(prompt_ids), []
        for row, ids in enumerate(prompt_ids, first):
            torch.manual_seed(100 * trainer.state.global_step + row)
            result = stock([ids], *args)
            rows += result[0] if isinstance(result, tuple) else result
        return (rows, *result[1:]) if isinstance(result, tuple) else rows

    trainer._generate_single_turn = generate
    return trainer


def outcome(trainer, mesh=None, checkpoint=None):
    """Trains, and returns the rollouts of each step, the logs and the weights."""
    rollouts, kinds = [], set()

    class Watcher(transformers.TrainerCallback):
        def on_log(self, *args, **kwargs):
            logs = getattr(trainer, "_logs", {})
            names = "prompt", "completion", "advantages"
            rollouts.append([list(logs.get(name, ())) for name in names])

    trainer.add_callback(Watcher)
    layer = next(part for name, part in trainer.model.named_modules() if name.endswith("mlp"))
    layer.register_forward_hook(lambda _, args, out: kinds.add((out.requires_grad, type(out))))
    start = [p.detach().clone() for p in trainer.model.parameters()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GatherWarning)  # TRL's own head gathers
        (trainer if mesh is None else parallelize_trainer(trainer, mesh)).train(checkpoint)
    assert {issubclass(kind, Sharded) for trained, kind in kinds if trained} == {mesh is not None}
    weights = [getattr(p, "full_tensor", p.clone)().detach() for p in trainer.model.parameters()]
    update = torch.cat([(p - old).flatten() for p, old in zip(weights, start, strict=True)])
    logs = [
        {name: value for name, value in entry.items() if not any(word in name for word in TIMES)}
        for entry in trainer.state.log_history
    ]
    return rollouts, logs, update


def assert_same(actual, expected, logs=True):
    assert expected[2].abs().max() > 1e-3
    assert_matches(actual[2], expected[2], 1e-4 * float(expected[2].abs().max()))
    for (*texts, advantages), (*wanted, values) in zip(actual[0], expected[0], strict=True):
        assert texts == wanted and advantages == pytest.approx(values, abs=1e-5)
    for entry, wanted in zip(actual[1], expected[1], strict=True):
        names = wanted if logs else {"reward", "num_tokens", "grad_norm"} & set(wanted)
        for name in names:
            assert entry[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-5), name


class TestOneGroup(ProcessTest):
    world_size = 2

    def check(self, make):
        with job(1):
            expected = outcome(make())
        with job(2):
            assert_same(outcome(make(), self.mesh), expected)

    def test_grpo(self):
        self.check(lambda: on_policy(GRPOTrainer, 2))

    def test_rloo(self):
        self.check(lambda: on_policy(RLOOTrainer, 2))

    def test_one_row_a_device(self):
        for kind in (GRPOTrainer, RLOOTrainer):
            self.check(lambda kind=kind: on_policy(kind, 1))

    def test_lora_with_a_reference_reused_rollouts_and_evaluation(self):
        settings = {"beta": 0.1, "num_iterations": 2, "eval_strategy": "steps", "eval_steps": 2}
        settings |= {"per_device_eval_batch_size": 2, "parts": {"eval_dataset": prompts(3)}}
        for kind in (GRPOTrainer, RLOOTrainer):
            self.check(lambda kind=kind: on_policy(kind, 2, lora, **settings))

    def test_rewards_and_rollouts_that_differ_between_ranks_are_the_first_ranks(self):
        def make():
            own = random.Random(dist.get_rank() if is_parallel else 0)

            def rollout(prompts, trainer):
                ids = [
                    [own.randrange(3, VOCABULARY) for _ in range(own.randint(1, 5))]
                    for _ in prompts
                ]
                return {
                    "prompt_ids": tokenizer()(prompts).input_ids,
                    "completion_ids": ids,
                    "logprobs": None,
                }

            def judge(completions, **_):
                return [own.random() for _ in completions]

            return on_policy(GRPOTrainer, 2, parts={"reward_funcs": judge, "rollout_func": rollout})

        with job(1):
            is_parallel = False
            expected = outcome(make())
        with job(2):
            is_parallel = True
            assert_same(outcome(make(), self.mesh), expected)

    def test_grpo_resumes_under_fsdp(self):
        settings = {"optim": "adamw_torch", "adam_epsilon": 0.1}  # FSDP needs a state to load
        with job(1):
            expected = outcome(on_policy(GRPOTrainer, 2, **settings))
        with fsdp_on_cpus(), common_folder() as folder:
            settings |= {"folder": folder, "save_strategy": "steps", "save_steps": 2, "fsdp": True}
            for checkpoint in (None, f"{folder}/checkpoint-2"):
                with job(2):
                    trainer = on_policy(GRPOTrainer, 2, fsdp_config={"version": 2}, **settings)
                    rollouts, _, update = outcome(trainer, self.mesh, checkpoint)
                assert rollouts[-1][:2] == expected[0][-1][:2]
                assert_matches(update, expected[2], 1e-4 * float(expected[2].abs().max()))

    def test_a_generation_batch_of_the_users_must_be_settled(self):
        for given, cure, value in [
            ({"steps_per_generation": 4}, "generation_batch_size", 8),
            ({"generation_batch_size": 4}, "steps_per_generation", 2),
        ]:
            with job(1):
                expected = outcome(on_policy(GRPOTrainer, 2, **given))
            with job(2):
                trainer = on_policy(GRPOTrainer, 2, **given)
                with pytest.raises(ValueError, match=f"trainer.args.{cure} = {value} to keep"):
                    parallelize_trainer(trainer, self.mesh)
                setattr(trainer.args, cure, value)
                assert_same(outcome(trainer, self.mesh), expected)

    def test_what_cannot_be_exact_is_refused_by_name(self):
        with job(2):
            trainer = on_policy(GRPOTrainer, 1, gradient_accumulation_steps=1)
            with pytest.raises(ValueError, match=r"generation batch has 1 row.*raise gradient_acc"):
                parallelize_trainer(trainer, self.mesh)
            settings = {"eval_strategy": "steps", "per_device_eval_batch_size": 1}
            trainer = on_policy(RLOOTrainer, 2, parts={"eval_dataset": prompts(2)}, **settings)
            with pytest.raises(ValueError, match="evaluation batch has 1 row"):
                parallelize_trainer(trainer, self.mesh)

            trainer = on_policy(GRPOTrainer, 2)
            for field, name in [
                ("use_vllm", "use_vllm"),
                ("use_transformers_continuous_batching", "continuous batching"),
                ("tools", "tools"),
                ("environment_factories", "an environment_factory"),
            ]:
                refused = pytest.raises(NotImplementedError, match=f"not work with {name}")
                with mock.patch.object(trainer, field, True), refused:
                    parallelize_trainer(trainer, self.mesh)
            from trl.experimental.online_dpo import OnlineDPOTrainer

            trainer.__class__ = type("Mine", (OnlineDPOTrainer,), {})
            with pytest.raises(NotImplementedError, match="TRL's OnlineDPOTrainer"):
                parallelize_trainer(trainer, self.mesh)


class TestTwoGroups(ProcessTest):
    world_size = 4

    def check(self, kind, rows, names=("dp", "cp"), **settings):
        with job(1):
            expected = outcome(with_a_seed_for_each_row(on_policy(kind, 2 * rows, **settings)))
        with job(4):
            trainer = with_a_seed_for_each_row(on_policy(kind, rows, **settings))
            assert_same(outcome(trainer, context_mesh(2, names)), expected, logs=False)

    def test_grpo_with_a_prompts_generations_in_both_groups(self):
        self.check(GRPOTrainer, 2, num_generations=8, max_steps=2)

    def test_rloo_on_groups_that_are_not_neighbours(self):
        self.check(RLOOTrainer, 2, ("cp", "dp"), max_steps=2)

    def test_one_row_a_device(self):
        for kind in (GRPOTrainer, RLOOTrainer):
            self.check(kind, 1, gradient_accumulation_steps=1)


def pairs():
    rows = [
        {
            "prompt": text(i, 9 + i % 4),
            "chosen": text(20 + i, 5),
            "rejected": text(30 + i, 3 + i % 3),
        }
        for i in range(12)
    ]
    return datasets.Dataset.from_list(rows)


def trainer_named(name, folder):
    """With two rows for each process. The ones that sample do so with their own seeds."""
    evaluation = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2}
    if name == "GRPO stream":
        parts = {
            "train_dataset": prompts().to_iterable_dataset(),
            "eval_dataset": prompts(3).to_iterable_dataset(),
        }
        return on_policy(GRPOTrainer, 2, parts=parts, num_generations=4, **evaluation)
    if name == "GRPO fsdp":
        return on_policy(GRPOTrainer, 2, fsdp=True, fsdp_config={"version": 2})
    if name == "GRPO entropy":
        return on_policy(GRPOTrainer, 2, top_entropy_quantile=0.5, scale_rewards="batch")
    kind = getattr(trl, f"{name}Trainer", None) or getattr(
        importlib.import_module(f"trl.experimental.{name.lower()}"), f"{name}Trainer"
    )
    if name in ("GRPO", "RLOO", "GMPO"):
        return on_policy(kind, 2, lora, {"eval_dataset": prompts(3)}, beta=0.1, **evaluation)
    model, data, parts, settings = llama(), pairs(), {}, {"per_device_train_batch_size": 2}
    if name == "SFT":
        data = data.rename_column("chosen", "completion").remove_columns("rejected")
    elif name in ("DPO", "KTO"):
        parts["ref_model"] = llama(initializer_range=0.1)
    elif name == "Reward":
        model = llama("SequenceClassification", num_labels=1)
    elif name == "Distillation":
        data, parts["teacher_model"] = prompts(), llama(initializer_range=0.1)
        settings["max_completion_length"] = 4
    elif name == "GKD":
        turns = [("user", "prompt"), ("assistant", "chosen")]
        data = datasets.Dataset.from_list(
            [
                {"messages": [{"role": role, "content": row[key]} for role, key in turns]}
                for row in data
            ]
        )
        parts["teacher_model"], settings["max_new_tokens"] = llama(initializer_range=0.1), 4
    parts |= {"train_dataset": data, "eval_dataset": data.select(range(5))}
    return build(kind, model, folder, parts, **settings | evaluation)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "GRPO",
        "GRPO stream",
        "GRPO fsdp",
        "GRPO entropy",
        "RLOO",
        "GMPO",
        "SFT",
        "DPO",
        "KTO",
        "Reward",
        "Distillation",
        "CPO",
        "ORPO",
        "GKD",
    ],
)
def test_two_groups_train_as_two_processes(name):
    def run(mesh):
        torch.set_num_threads(1)
        with fsdp_on_cpus(), job(mesh.size()), common_folder() as folder:
            return outcome(
                trainer_named(name, folder), context_mesh(2) if mesh.size() == 4 else None
            )

    expected = on_processes(2, run)[0]
    for actual in on_processes(4, run):
        assert_same(actual, expected)
