"""Tiny trainers of TRL's, and what a run of one gives: rollouts, logs, weights and work."""

import importlib
import tempfile
from typing import NamedTuple

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_cp import ContextParallel, parallelize_trainer
from dtensor_cp._style.boundary import Boundary
from dtensor_cp._tensor.sharded import Sharded
from tests.helpers.families import VOCABULARY, tiny
from tests.helpers.harness import assert_matches

WORDS = ["<pad>", "<bos>", "<eos>", *(f"w{i}" for i in range(VOCABULARY - 3))]
TIMES = "time", "second", "flos"
TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }} <eos>{% endgeneration %}"
    "{% else %}{{ message.content }}{% endif %}{% endfor %}"
)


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
        chat_template=TEMPLATE,
    )


def llama(task="CausalLM", **options):
    return tiny("llama", task, **{"initializer_range": 0.2} | options)


def lora(base=None, **options):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(base or llama(), config)


def save_tiny_model(folder):
    """It stands in for a model on the Hub."""
    llama().save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def text(start, length):
    return "".join(f" w{(start + i) % (VOCABULARY - 3)}" for i in range(length))


def prompts(count=16, length=12):
    return datasets.Dataset.from_list([{"prompt": text(i, length + i % 5)} for i in range(count)])


def reward(completions, **_):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


def build(kind, model, folder=None, parts=None, **settings):
    defaults = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    defaults |= {"disable_tqdm": True, "logging_steps": 1, "max_steps": 3}
    defaults |= {"optim": "sgd", "learning_rate": 0.1}
    package = importlib.import_module(kind.__module__.rpartition(".")[0])
    config = getattr(package, kind.__name__.replace("Trainer", "Config"), None)
    config = config or transformers.TrainingArguments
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


class LinearWork(TorchDispatchMode):
    """Counts the multiplications of this rank's matrix products. Attention's are batched."""

    count = of_rollouts = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.count += args[-2].numel() * args[-1].size(1)
        return func(*args, **kwargs or {})


class Outcome(NamedTuple):
    rollouts: list
    logs: list
    update: torch.Tensor
    work: list  # if it was counted: that of each training step, and of the generation in it


def count_work(trainer):
    """Gives a list, which gets an entry with each training step."""
    work, products = [], LinearWork()
    step, generate = trainer.training_step, getattr(trainer, "_generate_single_turn", None)

    def counted_step(*args, **kwargs):
        products.count = products.of_rollouts = 0
        with products:
            loss = step(*args, **kwargs)
        work.append((products.count, products.of_rollouts))
        return loss

    def counted_generation(*args, **kwargs):
        before, result = products.count, generate(*args, **kwargs)
        products.of_rollouts += products.count - before
        return result

    trainer.training_step, trainer._generate_single_turn = counted_step, counted_generation
    return work


def strictly(model, mesh):
    is_styled = Boundary.within(model)
    return model if is_styled else parallelize_module(model, mesh, ContextParallel(strict=True))


def outcome(trainer, mesh=None, checkpoint=None, counts=False):
    """Trains, with ``strict=True`` if there is a mesh."""
    rollouts, kinds, work = [], set(), []

    class Watcher(transformers.TrainerCallback):
        def on_log(self, *args, **kwargs):
            logs = getattr(trainer, "_logs", {})
            names = "prompt", "completion", "advantages"
            rollouts.append([list(logs.get(name, ())) for name in names])

    trainer.add_callback(Watcher)
    layer = next(part for name, part in trainer.model.named_modules() if name.endswith("mlp"))
    layer.register_forward_hook(lambda _, args, out: kinds.add((out.requires_grad, type(out))))
    start = [p.detach().clone() for p in trainer.model.parameters()]
    if mesh is not None:
        strictly(trainer.model, mesh)
        parallelize_trainer(trainer, mesh)
    if counts:
        work = count_work(trainer)
    trainer.train(checkpoint)
    assert {issubclass(kind, Sharded) for trained, kind in kinds if trained} == {mesh is not None}
    weights = [getattr(p, "full_tensor", p.clone)().detach() for p in trainer.model.parameters()]
    update = torch.cat([(p - old).flatten() for p, old in zip(weights, start, strict=True)])
    logs = [
        {name: value for name, value in entry.items() if not any(word in name for word in TIMES)}
        for entry in trainer.state.log_history
    ]
    return Outcome(rollouts, logs, update, work)


def assert_same(actual, expected, logs=True):
    assert expected[2].abs().max() > 1e-3
    assert_matches(actual[2], expected[2], 1e-4 * float(expected[2].abs().max()))
    for (*texts, advantages), (*wanted, values) in zip(actual[0], expected[0], strict=True):
        assert texts == wanted and advantages == pytest.approx(values, abs=1e-5)
    for entry, wanted in zip(actual[1], expected[1], strict=True):
        names = wanted if logs else {"reward", "num_tokens", "grad_norm"} & set(wanted)
        for name in names:
            value = wanted[name]  # None for a teacher that had no row
            near = None if value is None else pytest.approx(value, rel=1e-4, abs=1e-5)
            # While the model equals its reference, rounding alone says which reward is larger.
            is_tie = name == "rewards/accuracies" and wanted["rewards/margins"] == 0
            assert is_tie or entry[name] == near, name


def pairs(length):
    rows = [
        {
            "prompt": text(i, length + i % 4),
            "chosen": text(20 + i, length // 2),
            "rejected": text(30 + i, length // 3 + i % 3),
        }
        for i in range(12)
    ]
    return datasets.Dataset.from_list(rows)


def chats(rows):
    turns = [("user", "prompt"), ("assistant", "chosen")]
    return datasets.Dataset.from_list(
        [{"messages": [{"role": role, "content": row[key]} for role, key in turns]} for row in rows]
    )


def trainer_named(name, folder=None, model=llama, length=9, parts=None, **settings):
    """With two rows for each process, and an evaluation at the third step."""
    defaults = {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 2}
    defaults |= {"per_device_train_batch_size": 2}
    if settings.get("fsdp"):
        defaults["fsdp_config"] = {"version": 2}
    package = "trl" if name == "Plain" or hasattr(trl, f"{name}Trainer") else None
    package = importlib.import_module(package or f"trl.experimental.{name.lower()}")
    kind = transformers.Trainer if name == "Plain" else getattr(package, f"{name}Trainer")
    own, data = {}, pairs(length)
    model = (
        llama("SequenceClassification", num_labels=1)
        if (name, model) == ("Reward", llama)
        else model()
    )
    if name == "Plain":
        data = data.map(lambda row: tokenizer()(row["prompt"]), remove_columns=data.column_names)
        own["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    elif name == "SFT" and not settings.get("assistant_only_loss"):
        data = data.rename_column("chosen", "completion").remove_columns("rejected")
    elif name in ("SFT", "GKD"):
        data = chats(data)
    elif name in ("GRPO", "RLOO", "GMPO", "Distillation"):
        data, defaults["max_completion_length"] = prompts(16, length), 4
    if name in ("GRPO", "RLOO", "GMPO"):
        own["reward_funcs"] = reward
        defaults |= {"gradient_accumulation_steps": 2, "num_generations": 2, "beta": 0.0}
    elif name in ("DPO", "KTO") and not isinstance(model, peft.PeftModel):
        own["ref_model"] = llama(initializer_range=0.1)
    elif name in ("Distillation", "GKD"):
        own["teacher_model"] = llama(initializer_range=0.1)
        defaults |= {"max_new_tokens": 4} if name == "GKD" else {}
    own |= {"train_dataset": data, "eval_dataset": data.select(range(5))}
    return build(kind, model, folder, own | (parts or {}), **defaults | settings)
