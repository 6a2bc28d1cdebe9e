"""What the cost model knows of the hardware, and the file that holds it."""

import json
import os
from dataclasses import MISSING, asdict, dataclass, fields

from dtensor_cp._core.files import replacing

_FORMAT, _VERSION = "dtensor-cp profile", 1
_LARGEST_FILE = 2**20
_SMALLEST, _LARGEST = 1e-100, 1e100  # so that no prediction overflows


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The speeds from which ``strategy="auto"`` chooses. Units are seconds, bytes and FLOP.

    ``dtensor-cp calibrate`` measures them.

    Attributes:
        attention_flops: One rank's rate in the attention kernel's products, on large tiles.
        gemm_flops: One rank's rate in matrix products.
        call_time: The fixed cost of a kernel call, with the Python around it.
        memory_bandwidth: The rate at which one rank copies.
        latency: The fixed cost of an all-to-all inside a node.
        bandwidth: What one rank can send to its node in a second, or receive from it.
        cross_latency: As ``latency``, across nodes.
        cross_bandwidth: As ``bandwidth``, across nodes.
        full_duplex: Whether two ranks send to each other at the same time. In gloo's all-to-all,
            they mostly take turns.
        score_time: What the kernel spends on a score in forward, besides the products.
        setup_time: The fixed cost of an attention call's forward, or of its backward.
        message_time: What a message takes from the rank's own work, beyond a ``call_time``.
        transport_time: What sending or receiving a byte takes from the rank's own work, as when
            both need the same core.
        burst, cross_burst: The bytes of a message that pass at once, as under a rate limit.
        ranks_per_node: For plans. A running job finds it out by itself.
        workspace: The memory that an attention call may use for its messages.
        device_type: What the speeds are of, such as ``"cpu"`` or ``"cuda"``.
        measured_ranks, measured_nodes: What it was calibrated on, or 0.

    Example:
        >>> from dataclasses import replace
        >>> replace(Profile.typical("cuda"), cross_bandwidth=12.5e9).ranks_per_node
        8
    """

    attention_flops: float
    gemm_flops: float
    call_time: float
    memory_bandwidth: float
    latency: float
    bandwidth: float
    cross_latency: float
    cross_bandwidth: float
    full_duplex: bool = True
    score_time: float = 0.0
    setup_time: float = 0.0
    message_time: float = 0.0
    transport_time: float = 0.0
    burst: int = 0
    cross_burst: int = 0
    ranks_per_node: int = 8
    workspace: int = 4 * 2**30
    device_type: str = "cuda"
    measured_ranks: int = 0
    measured_nodes: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                if type(value) is not bool:
                    raise ValueError(f"{field.name} must be true or false, not {value!r}.")
            elif field.type is str:
                if not (type(value) is str and value.isascii() and value.isidentifier()):
                    raise ValueError(f'{field.name} must be a name like "cpu", not {value!r}.')
            elif type(value) not in (int, field.type) or not (
                _SMALLEST <= value <= _LARGEST or value == field.default == 0
            ):
                kind = "integer" if field.type is int else "number"
                raise ValueError(f"{field.name} must be a positive {kind}, not {value!r}.")

    @staticmethod
    def typical(device_type: str) -> "Profile":
        """What ``"auto"`` assumes without a profile: one CPU thread, or else a current GPU."""
        return _CPU if device_type == "cpu" else _GPU

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        """Reads a file that `save` wrote."""
        with open(path, "rb") as file:
            text = file.read(_LARGEST_FILE)
        try:
            return cls(**_speeds_in(json.loads(text)))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{os.fspath(path)} is not a usable profile: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, atomically."""
        with replacing(path) as temporary:
            temporary.write_text(json.dumps(self._document(), indent=2) + "\n", encoding="utf-8")

    def _document(self) -> dict[str, object]:
        return {"format": _FORMAT, "format_version": _VERSION, **asdict(self)}


GivenProfile = Profile | str | os.PathLike[str] | None


def as_profile(given: GivenProfile) -> Profile | None:
    if given is None or isinstance(given, Profile):
        return given
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"profile must be a Profile or the path of one, not {given!r}.")
    return Profile.load(given)


def _speeds_in(document: object) -> dict:
    if not isinstance(document, dict) or document.pop("format", None) != _FORMAT:
        raise ValueError(f'it lacks "format": "{_FORMAT}".')
    if (version := document.pop("format_version", None)) != _VERSION:
        is_newer = type(version) is int and version > _VERSION
        cure = "Upgrade dtensor-cp" if is_newer else f'Write "format_version": {_VERSION}'
        raise ValueError(
            f"its format_version is {version!r}, and this release reads the number {_VERSION}. "
            f"{cure}."
        )
    known = {field.name: field.default for field in fields(Profile)}
    if unknown := document.keys() - known:
        raise ValueError(f"{min(unknown)!r} is not one of {', '.join(known)}.")
    if missing := [name for name in known if known[name] is MISSING and name not in document]:
        raise ValueError(f"it lacks {', '.join(missing)}.")
    return document


# One thread of a server CPU in fp32 with gloo, as measured; across nodes, 10 Gbit Ethernet.
_CPU = Profile(
    attention_flops=75e9,
    gemm_flops=80e9,
    call_time=1e-4,
    memory_bandwidth=5e9,
    latency=3e-4,
    bandwidth=1.5e9,
    cross_latency=4e-4,
    cross_bandwidth=1e9,
    full_duplex=False,
    score_time=1.5e-10,
    setup_time=4e-4,
    transport_time=2e-10,
    device_type="cpu",
)
# Not measured: round figures for an H100 in bf16, with NVLink and 400 Gbit InfiniBand.
_GPU = Profile(
    attention_flops=400e12,
    gemm_flops=650e12,
    call_time=5e-5,
    memory_bandwidth=1.2e12,
    latency=3e-5,
    bandwidth=300e9,
    cross_latency=6e-5,
    cross_bandwidth=40e9,
)
