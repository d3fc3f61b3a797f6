"""The result of a parity check, as a table or as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Check:
    subject: str  # a graph, or the tokenizer, generation or files
    what: str
    result: str
    failure: str | None = None  # a sentence that names the first thing to differ


@dataclass
class Report:
    device: str
    tolerance: float
    checks: list[Check] = field(default_factory=list)
    ties: int = 0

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
        return f"{verdict} {len(self.checks)} checks on {self.device}, with {self.ties} ties"

    def record(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "summary": self.summary,
            "failure": self.failure,
            **asdict(self),
        }

    def table(self) -> str:
        rows = [("", "compared with eager mode", "result", "")] + [
            (check.subject, check.what, check.result, "FAIL" if check.failure else "ok")
            for check in self.checks
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines.append(
            f"Parity {self.summary}. Errors are relative to each tensor's largest value; "
            f"the limit is {self.tolerance:g}."
        )
        return "\n".join(lines)
