"""The result of one check."""

from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """Jobs run, but slower, or only some of them."""
    FAULT = "fault"
    """Jobs fail, or are not safe."""


@dataclass(frozen=True)
class Finding:
    code: str
    """Stable, for programs. The text and the fix are for people."""
    severity: Severity
    text: str
    fix: str


def ok(code: str, text: str) -> Finding:
    return Finding(code, Severity.OK, text, "")


def warning(code: str, text: str, fix: str) -> Finding:
    return Finding(code, Severity.WARNING, text, fix)


def fault(code: str, text: str, fix: str) -> Finding:
    return Finding(code, Severity.FAULT, text, fix)


def text_and_fix(message: str, usual_fix: str) -> tuple[str, str]:
    """An error's message ends with its fix, after a semicolon."""
    text, _, fix = message.rpartition("; ")
    return (text, fix) if text else (fix, usual_fix)
