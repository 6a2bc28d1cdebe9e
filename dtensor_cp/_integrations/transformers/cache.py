"""A `ShardedKVCache` behind the interface of Transformers' caches."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from dtensor_cp._decode.cache import ShardedKVCache
from dtensor_cp._decode.layer import Layer, window_start
from dtensor_cp._integrations.transformers.indexer_cache import ShardedIndexerKeys
from dtensor_cp._integrations.transformers.lazy import CachedTensor
from dtensor_cp._tensor.sharded import Sharded, replicate


class ShardedLayer(cache_utils.CacheLayerMixin):
    """A layer of a Transformers cache whose tokens are spread over the ranks."""

    is_croppable, supports_early_init = True, False

    def __init__(self, layer: Layer, sliding_window: int | None) -> None:
        self.layer, self.sliding_window = layer, sliding_window
        self.is_sliding = sliding_window is not None
        self.record_past = False  # while set, nothing is evicted before `crop` says what stays

    @property
    def is_initialized(self) -> bool:
        return self.layer.pages is not None

    @property
    def nbytes(self) -> int:
        """What this rank holds, spare room included."""
        return 0 if self.layer.pages is None else self.layer.pages.nbytes

    @property
    def keys(self) -> Tensor | None:
        return self.layer.as_sharded(self.layer.start)[0] if self.is_initialized else None

    @property
    def values(self) -> Tensor | None:
        return self.layer.as_sharded(self.layer.start)[1] if self.is_initialized else None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing is set aside before the first tokens come."""

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        layer, start, is_first = self.layer, self._start, not self.layer.length
        layer.require(start)
        self._evict()
        layer.append(key_states, value_states)
        if not isinstance(key_states, Sharded):
            return CachedTensor.pair(layer, start)
        visible = (key_states, value_states) if is_first else layer.as_sharded(start)
        self._evict()
        return visible

    @property
    def _start(self) -> int:
        return window_start(self.layer.length, self.sliding_window)

    def _evict(self) -> None:
        if not self.record_past:
            self.layer.keep(self._start, self.layer.length)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.layer.length - self._start + query_length, self._start

    def get_seq_length(self) -> int:
        return self.layer.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    get_max_cache_shape = get_max_length

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """As in Transformers, a negative number drops tokens. A positive one is a length."""
        length, amount = self.layer.length, int(tokens_to_remove)
        stop = min(amount, length) if amount > 0 else max(length + amount, 0)
        start = window_start(stop, self.sliding_window)
        if stop:
            self.layer.require(start)
        self.layer.keep(start, stop)

    def reset(self) -> None:
        self.layer.clear()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.layer.reorder(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.layer.reorder(self._rows().repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            self.layer.reorder(self._rows()[torch.as_tensor(indices, device="cpu")])

    def _rows(self) -> Tensor:
        pages = self.layer.pages
        return torch.arange(0 if pages is None else len(pages.sample[0]), device="cpu")


class _WithRecurrentState(ShardedLayer):
    """For a layer that has a recurrence beside its attention. Every rank holds that state whole."""

    is_compileable = False
    _stock: Any  # the class of Transformers that keeps it

    def lazy_initialization(self, *keys_and_values: Tensor, **states: Any) -> None:
        if states:
            self._stock.lazy_initialization(self, **states)

    def activate_past_recording(self, **kwargs: Any) -> None:
        self._stock.activate_past_recording(self, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        self._stock.crop(self, tokens_to_remove)
        super().crop(tokens_to_remove)

    def reset(self) -> None:
        self._stock.reset(self)
        super().reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._stock.reorder_cache(self, beam_idx)
        super().reorder_cache(beam_idx)


@functools.cache
def _replacements() -> dict[type, Any]:
    """Our layer for each stock one that this release of Transformers has."""
    kinds: dict[type, Any] = {
        cache_utils.DynamicLayer: ShardedLayer,
        cache_utils.DynamicSlidingWindowLayer: ShardedLayer,
    }
    if indexed := getattr(cache_utils, "DynamicCompressedLayer", None):  # for top-k attention
        keys = type("ShardedDynamicLayer", (ShardedLayer, cache_utils.DynamicLayer), {})
        kinds[indexed] = type("ShardedIndexedLayer", (ShardedIndexerKeys, indexed, keys), {})
    for attention in ("Full", "SlidingWindow"):
        if hybrid := getattr(cache_utils, f"LinearAttentionAnd{attention}AttentionLayer", None):
            state = cache_utils.LinearAttentionLayer
            bases = _WithRecurrentState, state
            kinds[hybrid] = type("ShardedHybridLayer", bases, {"_stock": state})
    return kinds


def is_sharded(cache: Any) -> bool:
    """Whether it holds tokens, and all its keys and values are in our layers."""
    if not isinstance(cache, cache_utils.DynamicCache):
        return False
    layers = [layer for layer in cache.layers if isinstance(layer, cache_utils.CacheLayerMixin)]
    if not layers and any(hasattr(layer, "conv_states") for layer in cache.layers):
        return cache.has_previous_state()
    return all(isinstance(layer, ShardedLayer) for layer in layers) and any(
        layer.get_seq_length() for layer in layers
    )


def replicate_conv_states(cache: Any) -> None:
    """To take guesses back, a cache keeps a convolution's whole input, and then crops it."""
    for layer in cache.layers if isinstance(cache, cache_utils.DynamicCache) else ():
        states: Any = getattr(layer, "conv_states", None)
        for index, state in states.items() if isinstance(states, dict) else ():
            if isinstance(state, Sharded) and state.size(-1) <= layer.conv_kernel_size[index]:
                states[index] = replicate(state)


def shard(cache: Any, store: ShardedKVCache) -> bool:
    """Puts ``store`` behind a new stock cache, unless that has attention layers of another kind."""
    if type(cache) is not cache_utils.DynamicCache or cache.offloading or not cache.layers:
        return False
    attending = [layer for layer in cache.layers if isinstance(layer, cache_utils.CacheLayerMixin)]
    if not all(type(layer) in _replacements() for layer in attending):
        return False
    for number, stock in enumerate(cache.layers):
        if kind := _replacements().get(type(stock)):
            window = getattr(stock, "sliding_window", None)
            own = kind(layer=store._layer(number), sliding_window=window)
            own.record_past = getattr(stock, "record_past", False)
            if isinstance(own, _WithRecurrentState):
                unused = {"keys", "values", "is_initialized"}
                for name in vars(stock).keys() - unused:
                    setattr(own, name, getattr(stock, name))
            cache.layers[number] = own
    return True


def adapted(store: ShardedKVCache, config: Any) -> Any:
    """A cache for the model of this config, all of whose state is in ``store``."""
    cache = cache_utils.DynamicCache(config=config)
    # In older releases, a model with such layers has a cache class of its own.
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    states = "conv_states", "compressed_states"
    has_state = any(hasattr(layer, name) for layer in cache.layers for name in states)
    if has_state or kinds & {"conv", "mamba", "linear_attention"} or not shard(cache, store):
        raise NotImplementedError(
            f"A {config.model_type} model caches more than keys and values, which is all that a "
            "ShardedKVCache holds. Leave the cache out, so that the model makes its own."
        )
    if store._windows is not None:
        raise ValueError(
            "A Transformers model has its windows in its config. Make the ShardedKVCache without."
        )
    return cache
