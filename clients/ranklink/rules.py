"""Choices made by small rules, tried in order of priority. The first that matches wins."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

Question = TypeVar("Question")
Answer = TypeVar("Answer")

Match = tuple[Answer, str] | None
"""What a rule returns: its answer with the reason, or None to leave it to the next rule."""


class Decision(NamedTuple, Generic[Answer]):
    """The answer, the name of the rule that gave it, and its reason."""

    answer: Answer
    rule: str
    reason: str


class _Rule(NamedTuple, Generic[Question, Answer]):
    priority: int
    name: str
    match: Callable[[Question], Match[Answer]]


class Registry(Generic[Question, Answer]):
    """Each operation has its own rules. The smallest priority is tried first."""

    def __init__(self) -> None:
        self._rules: dict[str, list[_Rule[Question, Answer]]] = {}

    @property
    def operations(self) -> tuple[str, ...]:
        """The operations that have rules."""
        return tuple(self._rules)

    def rule(
        self, priority: int, *operations: str
    ) -> Callable[[Callable[[Question], Match[Answer]]], Callable[[Question], Match[Answer]]]:
        """Registers a function under its own name. Raises ValueError if the priority is taken."""

        def register(
            match: Callable[[Question], Match[Answer]],
        ) -> Callable[[Question], Match[Answer]]:
            added = _Rule(priority, match.__name__.lstrip("_"), match)
            for operation in operations:
                rules = self._rules.setdefault(operation, [])
                if rival := next((rule for rule in rules if rule.priority == priority), None):
                    raise ValueError(
                        f"rules {rival.name} and {added.name} both have priority {priority} for "
                        f"{operation}; give each its own"
                    )
                rules.append(added)
                rules.sort(key=lambda rule: rule.priority)
            return match

        return register

    def decide(self, operation: str, question: Question) -> Decision[Answer] | None:
        """None if no rule matches."""
        for rule in self._rules.get(operation, ()):
            if found := rule.match(question):
                return Decision(found[0], rule.name, found[1])
        return None
