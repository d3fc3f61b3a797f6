"""The result of a parity check, as a table or as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Check:
    subject: str  # a graph, or the tokenizer, generation, quality or files
    what: str
    result: str
    failure: str | None = None  # a sentence that names the first thing to differ


@dataclass(frozen=True)
class Sample:
    input: str
    eager: str
    bundle: str


@dataclass
class Report:
    device: str
    limits: dict[str, float]
    checks: list[Check] = field(default_factory=list)
    ties: int = 0
    samples: list[Sample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # choices that were made for the user

    @property
    def passed(self) -> bool:
        return self.failure is None

    @property
    def failure(self) -> str | None:
        return next((check.failure for check in self.checks if check.failure), None)

    @property
    def summary(self) -> str:
        failed = sum(check.failure is not None for check in self.checks)
        verdict = f"FAILED {failed} of" if failed else "passed"
        ties = f", with {self.ties} ties" * ("tolerance" in self.limits)
        return f"{verdict} {len(self.checks)} checks on {self.device}{ties}"

    def as_json(self) -> dict[str, Any]:
        verdict = {"passed": self.passed, "summary": self.summary, "failure": self.failure}
        return verdict | asdict(self)

    def record(self) -> dict[str, Any]:
        """For the manifest, which must not carry the user's samples."""
        return {name: value for name, value in self.as_json().items() if name != "samples"}

    def table(self) -> str:
        rows = [("", "compared with eager mode", "result", "")] + [
            (check.subject, check.what, check.result, "FAIL" if check.failure else "ok")
            for check in self.checks
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        for sample in self.samples:
            lines += [
                "",
                *(f"  {label:<6} {text[:200]!r}" for label, text in asdict(sample).items()),
            ]
        verdict = f"Parity {self.summary}."
        if tolerance := self.limits.get("tolerance"):
            verdict += f" Tolerance: {tolerance:g}, relative to each tensor's largest value."
        return "\n".join([*lines, "", verdict, *(f"note: {note}" for note in self.notes)])
