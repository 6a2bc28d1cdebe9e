"""The demo's results, as a table and as JSON."""

import math
from dataclasses import asdict, dataclass
from statistics import median

from dtensor_cp._cli.outputs import as_json, counted, mib, table

# Ranks add in another order, and a deep model in fp32 magnifies the rounding.
TOLERANCE = 1e-4


@dataclass(frozen=True)
class ComparedStep:
    loss: float
    single_loss: float
    loss_error: float
    gradient_error: float
    seconds: float
    single_seconds: float


@dataclass(frozen=True)
class Generation:
    prompt_tokens: int
    tokens: list[int]
    single_tokens: list[int]
    text: str
    logit_error: float  # up to the first token that differs, which a tie may cause
    token_seconds: float
    single_token_seconds: float
    cache_bytes: int
    single_cache_bytes: int

    @property
    def matches(self) -> bool:
        return self.logit_error <= TOLERANCE

    def rows(self) -> list[list[str]]:
        times = self.single_token_seconds, self.token_seconds
        return [
            ["logit error, generating", "", f"{self.logit_error:.1e}"],
            ["time per new token", *(f"{1000 * s:.1f} ms" if s > 0 else "" for s in times)],
            ["KV cache per rank", mib(self.single_cache_bytes), mib(self.cache_bytes)],
        ]

    def as_text(self) -> str:
        same = "the same as" if self.tokens == self.single_tokens else "not the same as"
        return (
            f"{counted(len(self.tokens), 'new token')} after a prompt of {self.prompt_tokens:,}, "
            f"{same} in one process: {self.text!a}"
        )


@dataclass(frozen=True)
class DemoReport:
    """The results. Figures named ``single_*`` are of one process, and others of the worst rank."""

    model: str | None
    parameters: int
    text: str | None
    seq_len: int
    ranks: int
    device: str
    backend: str
    threads: int
    torch: str
    steps: list[ComparedStep]
    activation_bytes: int
    single_activation_bytes: int
    gather_warnings: list[str]
    notes: list[str]
    generation: Generation | None = None

    @property
    def matches(self) -> bool:
        return self._training_matches and (self.generation is None or self.generation.matches)

    @property
    def _training_matches(self) -> bool:
        return all(s.loss_error <= TOLERANCE and s.gradient_error <= TOLERANCE for s in self.steps)

    def _summary(self) -> dict[str, float]:
        seconds = median(step.seconds for step in self.steps)
        single_seconds = median(step.single_seconds for step in self.steps)
        return {
            "loss_error": max(step.loss_error for step in self.steps),
            "gradient_error": max(step.gradient_error for step in self.steps),
            "seconds": seconds,
            "single_seconds": single_seconds,
            "speedup": single_seconds / seconds,
            "activation_share": self.activation_bytes / self.single_activation_bytes,
        }

    def as_json(self) -> str:
        head = {"matches": self.matches, "tolerance": TOLERANCE}
        return as_json(head | self._summary() | asdict(self))

    def as_text(self) -> str:
        model = self.model or "Built-in transformer"
        text = self.text or "Python's language reference"
        steps = counted(len(self.steps), "step")
        lines = [
            f"{model}, {self.parameters:,} parameters, fp32",
            f"{self.seq_len:,} tokens of {text}, {steps} after a warm-up",
            f"{counted(self.ranks, 'rank')} on {self.device} ({self.backend}). Each rank has "
            f"{counted(self.threads, 'thread')}, and so has the one process.",
            "",
            self._table(),
            "",
            *([self.generation.as_text()] if self.generation else []),
            *(f"Note: {note}" for note in self.notes),
            *(f"GatherWarning: {message}" for message in self.gather_warnings),
            *([] if self.gather_warnings else ["No op had to gather the sequence."]),
            self._verdict(),
        ]
        return "\n".join(lines)

    def _table(self) -> str:
        summary = self._summary()
        ends = {1: self.steps[0], len(self.steps): self.steps[-1]}
        rows = [
            *(
                [f"loss, step {n}", f"{s.single_loss:.6f}", f"{s.loss:.6f}"]
                for n, s in ends.items()
            ),
            ["loss error", "", f"{summary['loss_error']:.1e}"],
            ["gradient error", "", f"{summary['gradient_error']:.1e}"],
            ["step time", f"{summary['single_seconds']:.3f} s", f"{summary['seconds']:.3f} s"],
            ["speed-up", "", f"{summary['speedup']:.2f}x"],
            [
                "activations per rank",
                mib(self.single_activation_bytes),
                mib(self.activation_bytes),
            ],
            ["share of one process", "", f"{summary['activation_share']:.1%}"],
            *(self.generation.rows() if self.generation else []),
        ]
        return table(rows, ["", "one process", counted(self.ranks, "rank")])

    def _verdict(self) -> str:
        if self.matches:
            return f"Loss and gradients match one process (tolerance {TOLERANCE:.0e})."
        if self._training_matches:
            return f"NO MATCH: in generation, logits differ by more than {TOLERANCE:.0e}."
        if not all(math.isfinite(step.single_loss) for step in self.steps):
            return "NO MATCH: the loss is not finite even in one process. Check the weights."
        return f"NO MATCH: loss or gradients differ from one process by more than {TOLERANCE:.0e}."
