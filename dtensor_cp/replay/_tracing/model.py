"""The shape of a decoder like Llama: its parameters, and what it computes and keeps for a token."""

from dataclasses import dataclass
from typing import NamedTuple


class Part(NamedTuple):
    """A stretch of the model that treats each token alone."""

    name: str
    parameters: dict[str, int]  # the elements of each, in their order of use
    multiplied: int  # the weights that a token passes through
    saved_bytes: int  # for backward, of one token


@dataclass(frozen=True, kw_only=True)
class Model:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocab: int
    tied: bool = False
    biased: tuple[str, ...] = ()  # of q, k, v, o, gate, up and down
    head_norms: bool = False
    experts: int = 0
    active_experts: int = 0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"the KV heads must divide the heads, but they are {self.kv_heads} and "
                f"{self.heads}. Change --kv-heads."
            )

    def embedding(self) -> Part:
        return Part("embedding", {"embedding": self.vocab * self.hidden}, 0, 0)

    def before_attention(self, itemsize: int) -> Part:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parameters, saved = {"input_norm": self.hidden}, self._norm_bytes(itemsize)
        for name, width in (("q", queries), ("k", keys), ("v", keys)):
            parameters |= self._linear(name, self.hidden, width)
            saved += itemsize * width
            if self.head_norms and name != "v":
                parameters[f"{name}_norm"] = self.head_dim
                saved += (4 + itemsize) * width
        return Part("projections", parameters, self.hidden * (queries + 2 * keys), saved)

    def after_attention(self, itemsize: int) -> Part:
        hidden, inner, queries = self.hidden, self.intermediate, self.heads * self.head_dim
        parameters = self._linear("o", queries, hidden) | {"post_norm": hidden}
        saved = itemsize * queries + 4 * self.heads + self._norm_bytes(itemsize)
        if self.experts:
            each = self.experts * hidden
            parameters |= {"router": each, "gate_up": 2 * each * inner, "down": each * inner}
            saved += 2 * itemsize * hidden * self.active_experts
        else:
            parameters |= self._linear("gate", hidden, inner) | self._linear("up", hidden, inner)
            parameters |= self._linear("down", inner, hidden)
        used = (self.active_experts if self.experts else 1) * inner
        multiplied = hidden * (queries + self.experts + 3 * used)
        return Part("mlp", parameters, multiplied, saved + 4 * itemsize * used)

    def head(self, itemsize: int) -> Part:
        weights = self.vocab * self.hidden
        parameters = {"norm": self.hidden} | ({} if self.tied else {"head": weights})
        return Part("head", parameters, weights, self._norm_bytes(itemsize) + 4 * self.vocab)

    def parts(self, itemsize: int) -> list[Part]:
        """The model in forward order. Attention follows each part that is named "projections"."""
        layer = [self.before_attention(itemsize), self.after_attention(itemsize)]
        return [self.embedding(), *layer * self.layers, self.head(itemsize)]

    @property
    def parameters(self) -> int:
        return sum(sum(part.parameters.values()) for part in self.parts(1))

    def _linear(self, name: str, inputs: int, outputs: int) -> dict[str, int]:
        bias = {f"{name}_bias": outputs} if name in self.biased else {}
        return {name: inputs * outputs} | bias

    def _norm_bytes(self, itemsize: int) -> int:
        """What a norm saves for a token: its input in fp32, and its output twice."""
        return (4 + 2 * itemsize) * self.hidden
