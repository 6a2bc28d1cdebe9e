"""Transformers' models with several sequences: towers, sound, and encoders with decoders."""

import ast
import copy
import re
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_cp import ContextParallel, ZigZagShard
from dtensor_cp._core.trees import map_tensors
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randint, randn
from tests.helpers.traffic import received  # noqa: F401
from tests.helpers.work import LinearWork

transformers = pytest.importorskip("transformers")

from tests.helpers import families  # noqa: E402
from tests.helpers.towers import multimodal, packed_batch, stacked_batch, work_shares  # noqa: E402

slow = pytest.mark.slow
EAGER = {"attn_implementation": "eager"}


def assert_split(model, inputs, parts, world_size=3, style=None):
    shares = work_shares(model, inputs, world_size, parts, style)
    assert min(shares.values()) > 0 and max(shares.values()) <= 1.25 / world_size, shares


@pytest.mark.parametrize("world_size", [3, pytest.param(5, marks=slow)])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_packed_images(family, world_size):
    model = multimodal(family)
    assert_split(model, packed_batch(model), ["model.visual"], world_size)


def test_images_beside_videos_with_deepstack():
    model = multimodal("qwen3_vl")
    assert_split(model, packed_batch(model, videos=[(2, 4, 6)]), ["model.visual"])


@pytest.mark.parametrize("count", [2, 3])  # split by patch, and by image
@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_stacked_images(family, count):
    model = multimodal(family)
    assert_split(model, stacked_batch(model, count), ["model.vision_tower"])


def test_gemma3s_mask_over_its_images_is_not_searched_for(monkeypatch):
    monkeypatch.delattr("dtensor_cp.masks._function.FunctionMask._search")
    model = multimodal("gemma3")
    work_shares(model, stacked_batch(model, 3), 2)


@pytest.mark.parametrize("family", ["qwen2_5_vl", pytest.param("llava", marks=slow)])
def test_eager_towers(family):
    model = multimodal(family, "eager")
    work_shares(model, stacked_batch(model, 3) if family == "llava" else packed_batch(model))


@pytest.mark.parametrize("images", [[], [(1, 2, 2)]])
@pytest.mark.parametrize("family", [pytest.param("qwen2_5_vl", marks=slow), "qwen3_vl"])
def test_no_image_or_fewer_patches_than_ranks(family, images):
    model = multimodal(family)
    work_shares(model, packed_batch(model, images), 5)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("family", ["qwen3_vl", "t5"])
def test_checkpointing(family, reentrant):
    model = families.tiny("t5", "Seq2SeqLM") if family == "t5" else multimodal(family)
    inputs = families.batch_for(model, "Seq2SeqLM") if family == "t5" else packed_batch(model)

    def style(own, mesh):
        own.gradient_checkpointing_enable({"use_reentrant": reentrant})
        parallelize_module(own, mesh, ContextParallel(strict=True))

    work_shares(model, inputs | {"use_cache": False}, style=style)


@pytest.mark.parametrize("family", [pytest.param("qwen2_5_vl", marks=slow), "qwen3_vl", "llava"])
def test_whole_images_send_no_keys_and_their_features_travel_once(family, received):  # noqa: F811
    reference, is_packed = multimodal(family), family != "llava"
    images = [(1, 8, 12), (1, 6, 16), (1, 4, 24)]
    inputs = packed_batch(reference, images) if is_packed else stacked_batch(reference, 3)
    placeholders = int((inputs["input_ids"] == families.IMAGE_TOKEN).sum())

    def run(mesh):
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(strict=True))
        tower, marks = model.model.visual if is_packed else model.model.vision_tower, []
        with received() as count:
            tower.register_forward_pre_hook(lambda *_: marks.append(count.bytes))
            tower.register_forward_hook(lambda *_: marks.append(count.bytes))
            layer = model.model.language_model.layers[0]
            layer.register_forward_pre_hook(lambda *_: marks.append(count.bytes))
            model(**inputs)
        return marks[1] - marks[0], marks[2] - marks[1]

    in_tower, afterwards = zip(*on_threads(3, run), strict=True)
    assert max(in_tower) < 2 * 32 * 4  # one token's K and V; ranks only compare a few integers
    # A gather would bring each feature to two ranks. The rest are the placeholders' places.
    assert sum(afterwards) < 1.1 * placeholders * 32 * 4


def test_a_towers_windows_are_one_attention_call(monkeypatch):
    from dtensor_cp._attention import dispatch

    model, calls, attend = multimodal("qwen2_5_vl"), [], dispatch.attend
    monkeypatch.setattr(dispatch, "attend", lambda *args: calls.append(1) or attend(*args))
    work_shares(model, packed_batch(model), 2)
    assert len(calls) == 2 * (2 + 2)  # on two ranks, two layers of the tower and two of text


def test_a_layer_that_drops_the_packing_still_keeps_images_apart(monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    from dtensor_cp._integrations.transformers.attention_functions import PACKING

    model = multimodal("qwen3_vl")
    work_shares(copy.deepcopy(model), packed_batch(model, []), 2)  # installs our lookup
    lookup = ALL_ATTENTION_FUNCTIONS.get_interface

    def forgetful(*names):
        return lambda *args, **kwargs: lookup(*names)(
            *args, **{name: value for name, value in kwargs.items() if name != PACKING}
        )

    monkeypatch.setattr(ALL_ATTENTION_FUNCTIONS, "get_interface", forgetful)
    work_shares(model, packed_batch(model), 2)


def test_a_packed_tower_by_itself():
    model = multimodal("qwen3_vl")
    inputs, reference = packed_batch(model), model.model.visual
    args = inputs["pixel_values"], inputs["image_grid_thw"]
    expected = reference(*args).pooler_output

    def run(mesh):
        tower = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(strict=True))
        features = tower(*args).pooler_output
        assert len(features.to_local()) <= 1.25 / 3 * len(features)
        assert_matches(features, expected)

    on_threads(3, run)


def test_layouts_of_outputs_leave_a_towers_alone():
    reference = multimodal("qwen3_vl")
    inputs = packed_batch(reference)
    expected = reference(**inputs)

    def run(mesh):
        style = ContextParallel(output_layouts=Shard(1), use_local_output=True)
        out = parallelize_module(copy.deepcopy(reference), mesh, style)(**inputs)
        assert_matches(out.logits, expected.logits.chunk(2, 1)[mesh.get_local_rank()])
        assert isinstance(out.image_outputs.last_hidden_state, DTensor)
        assert_matches(out.image_outputs.pooler_output[1], expected.image_outputs.pooler_output[1])

    on_threads(2, run)


@pytest.mark.parametrize("part_first", [False, pytest.param(True, marks=slow)])
def test_a_styled_tower_in_a_styled_model(part_first):
    def style(model, mesh):
        plans = [ContextParallel(strict=True), {"model.visual": ContextParallel(strategy="ring")}]
        for plan in plans[::-1] if part_first else plans:
            parallelize_module(model, mesh, plan)

    model = multimodal("qwen3_vl")
    assert_split(model, packed_batch(model), ["model.visual"], style=style)


def sound(family, task, **options):
    model = families.tiny(family, task, **options)
    return model, families.batch_for(model, task)


def test_whisper():
    model, inputs = sound("whisper", "SpeechSeq2Seq")
    inputs["labels"] = randint(50, 2, 11) + 3
    assert_split(model, inputs, ["model.encoder", "model.decoder"])


@pytest.mark.parametrize("norm", ["group", pytest.param("layer", marks=slow)])
def test_wav2vec2_with_padding_and_masked_frames(norm):
    options = {"feat_extract_norm": norm, "do_stable_layer_norm": norm == "layer"}
    model, inputs = sound("wav2vec2", "CTC", apply_spec_augment=True, **options)
    inputs["mask_time_indices"] = randint(4, 2, 31) == 0
    inputs["input_values"] = randn(2, 10007).float()
    inputs["attention_mask"] = (torch.arange(10007) < torch.tensor([[10007], [6100]])).long()
    assert_split(model, inputs, ["wav2vec2.feature_extractor", "wav2vec2.encoder"])


@pytest.mark.parametrize(
    ("loading", "padding"),
    [(None, None), (None, "left"), (EAGER, "left"), pytest.param(EAGER, None, marks=slow)],
)
def test_t5(loading, padding):
    model = families.tiny("t5", "Seq2SeqLM", loading)
    inputs = families.batch_for(model, "Seq2SeqLM", 47, padding)
    inputs["labels"] = randint(50, 2, 29) + 3
    if padding:  # the first queries of this row see no key
        inputs["decoder_attention_mask"] = (torch.arange(29) >= torch.tensor([[0], [4]])).long()
    if loading:  # the reference's products of attention would count as linear layers
        work_shares(model, inputs)
    else:
        assert_split(model, inputs, ["encoder", "decoder"])


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            self.numel = max(self.numel, result.untyped_storage().nbytes() // result.element_size())
        return result


def test_t5_builds_no_bias_for_all_pairs():
    reference, length = families.tiny("t5", "Seq2SeqLM", num_layers=1, num_decoder_layers=1), 1100
    ids = randint(50, 1, length) + 3

    def run(mesh):
        model = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel(strict=True))
        with LargestTensor() as largest:
            model(input_ids=ids, labels=ids).loss.backward()
        return largest.numel

    assert max(on_threads(2, run)) < length**2 / 2  # the bias has this eight times


def test_t5_still_gives_its_attention_weights():
    reference = families.tiny("t5", "Seq2SeqLM", EAGER)
    inputs = families.batch_for(reference, "Seq2SeqLM") | {"output_attentions": True}
    expected = reference(**inputs)

    def run(mesh):
        out = parallelize_module(copy.deepcopy(reference), mesh, ContextParallel())(**inputs)
        for name in ("encoder_attentions", "decoder_attentions", "cross_attentions"):
            assert_matches(out[name][1], expected[name][1])

    on_threads(2, run)


def test_a_decoders_local_logits_are_in_zigzag_order():
    reference = families.tiny("bart", "Seq2SeqLM")
    inputs = families.batch_for(reference, "Seq2SeqLM")
    (expected := reference(**inputs)).loss.backward()

    def run(mesh):
        model = copy.deepcopy(reference)
        model.zero_grad()
        out = parallelize_module(model, mesh, ContextParallel(use_local_output=True))(**inputs)
        own = ZigZagShard(1).indices(7, 2, mesh.get_local_rank())
        assert_matches(out.logits, expected.logits[:, own])
        out.loss.backward()
        assert_same_gradients(model, reference, 1e-6)

    on_threads(2, run)


@pytest.mark.parametrize(
    "family", ["qwen3_vl", "t5", *(pytest.param(one, marks=slow) for one in ("llava", "whisper"))]
)
def test_generate_splits_the_encoder(family):
    if family in ("t5", "whisper"):
        reference, inputs = sound(family, "Seq2SeqLM" if family == "t5" else "SpeechSeq2Seq")
    else:
        reference = multimodal(family)
        inputs = stacked_batch(reference, 2) if family == "llava" else packed_batch(reference)
    del inputs["labels"]
    modality = None if reference.config.is_encoder_decoder else "image"

    def generate(model):
        encoder, totals = model.eval().get_encoder(modality), []
        with LinearWork() as work:
            encoder.register_forward_pre_hook(lambda *_: totals.append(work.total))
            encoder.register_forward_hook(lambda *_: totals.append(work.total))
            options = {"return_dict_in_generate": True, "output_logits": True}
            out = model.generate(**inputs, max_new_tokens=3, do_sample=False, **options)
        return torch.stack(out.logits), totals[1] - totals[0]

    expected, whole = generate(copy.deepcopy(reference))

    def run(mesh):
        style = ContextParallel(strict=True)
        logits, own = generate(parallelize_module(copy.deepcopy(reference), mesh, style))
        assert_matches(logits, expected)
        assert own <= 1.25 / 3 * whole

    on_threads(3, run)


def test_a_towers_outputs_keep_their_order():
    outputs = transformers.modeling_outputs.BaseModelOutput(randn(1), attentions=(randn(2),))
    outputs["hidden_states"] = (randn(3),)  # as `output_hidden_states` adds them
    assert list(map_tensors(torch.neg, outputs)) == list(outputs)


@slow
def test_a_towers_layers_share_one_reading_of_the_lengths(monkeypatch):
    from dtensor_cp._integrations.transformers import towers

    model, read, packed = multimodal("qwen3_vl"), [], towers.PackedCall
    monkeypatch.setattr(towers, "PackedCall", lambda *args: read.append(args[0]) or packed(*args))
    work_shares(model, packed_batch(model), 2)
    assert len(read) == 4 and len(set(map(id, read))) == 2  # one on each rank, for two layers


@slow
def test_a_towers_pixels_may_be_a_parameter():
    model = multimodal("llava")
    inputs = stacked_batch(model, 2)
    inputs["pixel_values"] = torch.nn.Parameter(inputs["pixel_values"])
    assert_split(model, inputs, ["model.vision_tower"])


@slow
def test_layers_that_loop_over_documents_use_their_ends_for_nothing_else():
    allowed = re.compile(
        r"lengths = cu_seqlens\[1:\] - cu_seqlens\[:-1\]|if cu_seqlens is None:"
        r"|.*torch.split\(tensor, lengths.tolist\(\), dim=2\).*|.*(get_max_seqlen|cu_seq_lens_q=).*"
    )
    checked = 0
    for path in Path(transformers.__path__[0]).glob("models/*/modeling_*.py"):
        source = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(source)) if "cu_seqlens" in source else ():
            if not (isinstance(node, ast.FunctionDef) and node.name == "forward"):
                continue
            code = ast.unparse(node.body[ast.get_docstring(node) is not None :])
            takes_ends = "cu_seqlens" in [argument.arg for argument in node.args.args]
            if takes_ends and "ALL_ATTENTION_FUNCTIONS" in code and ".tolist()" in code:
                uses = re.findall(r"^ *(.*\b(?:cu_seqlens|lengths)\b.*)$", code, re.M)
                assert all(map(allowed.fullmatch, uses)), (path.name, uses)
                checked += 1
    assert checked
