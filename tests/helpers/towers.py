"""Tiny multimodal models of Transformers, and batches whose sizes no rank count divides."""

import copy
import inspect

import torch
import transformers
from torch.distributed.tensor.parallel import parallelize_module

from dtensor_cp import ContextParallel
from tests.helpers import families
from tests.helpers.families import IMAGE_TOKEN, VOCABULARY
from tests.helpers.harness import assert_matches, assert_same_gradients, on_threads, randint, randn
from tests.helpers.work import LinearWork

VIDEO_TOKEN = IMAGE_TOKEN - 1
IMAGES = (1, 6, 10), (1, 14, 8), (1, 4, 12), (1, 2, 2)  # frames, rows and columns of patches
_TOKENS = {
    **dict.fromkeys(["image_token_id", "image_token_index"], IMAGE_TOKEN),
    **dict.fromkeys(["video_token_id", "video_token_index"], VIDEO_TOKEN),
}
_PACKED_TOWER = {
    "depth": 2,
    "patch_size": 2,
    "out_hidden_size": 32,
    "window_size": 8,
    "fullatt_block_indexes": [1],
    "deepstack_visual_indexes": [0, 1],
    "num_position_embeddings": 25,
}


def _set_known(config, values):
    for name, value in values.items():
        if name in vars(config):
            setattr(config, name, value)


def multimodal(family, attention=None, **options):
    """A model that reads text and images."""
    default = transformers.AutoConfig.for_model(family)
    config = type(default)(**families.shrunk(default) | families.OPTIONS.get(family, {}) | options)
    _set_known(config, _TOKENS)
    _set_known(config, {"image_grid_pinpoints": [[32, 64]]})
    if hasattr(getattr(config, "vision_config", None), "spatial_merge_size"):
        _set_known(config.vision_config, _PACKED_TOWER)
        if isinstance(rope := getattr(config.text_config, "rope_parameters", None), dict):
            rope |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    return families.built(config, "ImageTextToText", {"attn_implementation": attention})


def prompts(kinds):
    """Two rows of text around runs of placeholders, which ``kinds`` lists as (token, count)."""
    rows = [[5, 9], [7]]
    for i, (token, count) in enumerate(kinds):
        rows[i % 2] += [token] * count + (randint(VOCABULARY - 8, 3 + i, seed=i) + 3).tolist()
    length = max(map(len, rows)) // 6 * 6 + 7
    ids = torch.tensor([row + [0] * (length - len(row)) for row in rows])
    labels = ids.where((ids > 0) & (ids < VIDEO_TOKEN), -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def packed_batch(model, images=IMAGES, videos=()):
    """Images of unlike sizes, as one sequence of patches."""
    config = model.config.vision_config
    width = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    unit = config.spatial_merge_size**2
    runs = [(IMAGE_TOKEN, h * w // unit) for _, h, w in images]
    runs += [(VIDEO_TOKEN, h * w // unit) for frames, h, w in videos for _ in range(frames)]
    batch = prompts(runs)
    ids = batch["input_ids"]
    batch["mm_token_type_ids"] = (ids == IMAGE_TOKEN) + 2 * (ids == VIDEO_TOKEN)
    # The model finds them row by row.
    images = [*images[::2], *images[1::2]]
    for name, pixels, sizes in [("image", "", images), ("video", "_videos", videos)]:
        if sizes:
            batch[f"{name}_grid_thw"] = grids = torch.tensor(sizes)
            batch[f"pixel_values{pixels}"] = randn(int(grids.prod(1).sum()), width).float()
    return batch


def stacked_batch(model, count, **extras):
    """``count`` images of the tower's own size."""
    size = model.config.vision_config.image_size
    inputs = {"pixel_values": randn(count, 3, size, size).float(), **extras}
    with torch.no_grad():
        features = model.base_model.get_image_features(**inputs, return_dict=True).pooler_output
    batch = prompts([(IMAGE_TOKEN, one.shape[:-1].numel()) for one in features])
    if model.config.model_type in ("gemma3", "paligemma"):
        batch["token_type_ids"] = (batch["input_ids"] == IMAGE_TOKEN).long()
    return batch | inputs


def batches_for(model):
    """Packed images, or else stacked ones: two to split by patch, and three to split by image."""
    names = inspect.signature(model.forward).parameters
    if "image_grid_thw" in names:
        return [packed_batch(model)]
    size, batches = model.config.vision_config.image_size, []
    for count in (2, 3):
        extras = {}
        if hasattr(model.config, "image_grid_pinpoints"):  # an overview, and two crops
            extras["pixel_values"] = randn(count, 3, 3, size, size).float()
            extras["image_sizes"] = torch.tensor([[size - 9, 2 * size]] * count)
        elif "image_sizes" in names and model.config.vision_config.model_type == "pixtral":
            extras["image_sizes"] = torch.tensor([[size, size // 2], [size, size]] * 2)[:count]
        elif "pixel_attention_mask" in names:  # the images of one row
            extras["pixel_values"] = randn(1, count, 3, size, size).float()
        batches.append(stacked_batch(model, count, **extras))
    return batches


def work_shares(reference, inputs, world_size=3, parts=(), style=None):
    """Asserts that the results are those of one device, under ``strict``.

    Returns the busiest rank's share of the linear layers' work, in the model and in each part.
    """
    models = [copy.deepcopy(reference) for _ in range(world_size)]

    def step(model):
        work, spent = LinearWork(), dict.fromkeys(["", *parts], 0)

        def count(name, sign):
            spent[name] += sign * work.total

        for name in spent:
            part = model.get_submodule(name)
            part.register_forward_pre_hook(lambda *_, name=name: count(name, -1))
            part.register_forward_hook(lambda *_, name=name: count(name, 1))
        with work:
            out = model(**copy.deepcopy(inputs))
        spent = dict(spent)
        out.loss.backward()
        return out, spent

    expected, whole = step(reference)
    largest = max(float(p.grad.abs().max()) for p in reference.parameters() if p.grad is not None)

    def run(mesh):
        model = models[mesh.get_local_rank()]
        if style is None:
            parallelize_module(model, mesh, ContextParallel(strict=True))
        else:
            style(model, mesh)
        out, own = step(model)
        assert_matches(out.loss, expected.loss)
        assert_matches(out.logits, expected.logits)
        assert_same_gradients(model, reference, 1e-5 * largest)
        return own

    spent = on_threads(world_size, run)
    return {name: max(own[name] for own in spent) / max(whole[name], 1) for name in whole}
