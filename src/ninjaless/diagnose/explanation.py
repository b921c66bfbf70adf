"""From a log to its causes."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from ninjaless.diagnose import environment, patterns, reading
from ninjaless.diagnose.environment import Facts
from ninjaless.diagnose.patterns import Match
from ninjaless.diagnose.rules import KNOWN, RULES, context, served
from ninjaless.diagnose.rules.schema import Either, Rule, Step
from ninjaless.diagnose.rules.unknown import NO_CAUSE, SUSPECT, UNRECOGNIZED

_SUCCESSES = (
    "successfully <installed|built>",
    "finished processing dependencies",
    "<installed|built> {number} package",
)
_PATTERNS = (
    *(sign.pattern for rule in RULES for sign in rule.signs),
    *context.PATTERNS,
    *served.PATTERNS,
    *_SUCCESSES,
)
_MOST_FINDINGS = 5


class Finding(NamedTuple):
    code: str
    line: int
    evidence: str
    cause: str
    fix: str  # a line that starts with four spaces is a command
    confidence: str


class Explanation(NamedTuple):
    findings: list[Finding]  # the root cause first
    environment: dict[str, str]


class _Hit(NamedTuple):
    rule: Rule
    match: Match
    confidence: str

    @property
    def is_raised(self) -> bool:
        return bool(re.search(r"[A-Za-z]Error: ", self.match.surroundings))


def explain_text(text: str, redact: Callable[[str], str] = str) -> Explanation:
    return explain(reading.pieces(io.BytesIO(text.encode(errors="replace")), "the output"), redact)


def explain(
    pieces: Iterable[reading.Piece], redact: Callable[[str], str] = str, given: Facts | None = None
) -> Explanation:
    """`redact` is applied to all that is quoted from the log. `given` facts overrule the log's."""
    found = patterns.search(pieces, _PATTERNS)
    facts = context.facts_from(found) | (given or {})
    causes = _causes(found, facts)[:_MOST_FINDINGS]
    findings = [_finding(hit, facts, redact) for hit in causes]
    if causes and not causes[0].rule.stops_torch:
        steps = *served.for_triton(found, facts), findings[0].fix, *served.steps(found)
        findings[0] = findings[0]._replace(fix="\n".join(steps))
    return Explanation(findings, environment.described(facts))


def _hits(rules: Iterable[Rule], found: Mapping[str, list[Match]], facts: Facts) -> list[_Hit]:
    hits = [
        _Hit(rule, match, sign.confidence)
        for rule in rules
        for sign in rule.signs
        for match in found.get(sign.pattern, ())
        if rule.when(facts | match.captures | {"line": match.surroundings})
    ]
    return sorted(
        hits,
        key=lambda hit: (("high", "medium", "low").index(hit.confidence), hit.match.position, -len(hit.match.captures)),
    )


def _causes(found: Mapping[str, list[Match]], facts: Facts) -> list[_Hit]:
    known, unknown, wrappers, suspects = (
        _hits(rules, found, facts) for rules in (KNOWN, [UNRECOGNIZED], [NO_CAUSE], [SUSPECT])
    )
    success = max((match.position for pattern in _SUCCESSES for match in found.get(pattern, ())), default=-1)
    if not wrappers:  # a message before a later success was harmless, unless it was an exception
        known, unknown, suspects = (
            [hit for hit in hits if hit.match.position > success or hit.is_raised]
            for hits in (known, unknown, suspects)
        )
    if firm := [hit for hit in known if hit.confidence != "low"]:
        explained = {code for hit in firm for code in hit.rule.explains}
        return list(_first_of_each_code(hit for hit in firm if hit.rule.code not in explained))
    if unknown and unknown[0].confidence != "low":  # beside a compiler's error, only hints on its line count
        known = [hit for hit in known if hit.match.shares_a_line_with(unknown[0].match)]
    if known:
        return [next((hit for hit in known if hit.is_raised), known[0])]
    return [hit._replace(confidence="low") for hit in (unknown or wrappers or suspects)[:1]]


def _first_of_each_code(hits: Iterable[_Hit]) -> Iterator[_Hit]:
    seen = set()
    for hit in hits:
        if hit.rule.code not in seen:
            seen.add(hit.rule.code)
            yield hit


def _finding(hit: _Hit, facts: Facts, redact: Callable[[str], str]) -> Finding:
    captures = {name: redact(value) for name, value in hit.match.captures.items()}
    known = environment.with_advice(facts | captures | {"line": hit.match.surroundings})
    cause, fix = filled(hit.rule.cause, known)[0], "\n".join(filled(hit.rule.fix, known))
    return Finding(hit.rule.code, hit.match.line, hit.match.evidence(redact), redact(cause), fix, hit.confidence)


def filled(steps: Iterable[Step], facts: Mapping[str, str]) -> list[str]:
    """The steps that suit this system and these versions, filled in. One that needs an unknown fact is left out."""
    other, own = ("Linux: ", "Windows: ") if facts.get("system") == "Windows" else ("Windows: ", "Linux: ")
    lines = []
    for step in steps:
        if isinstance(step, Either):
            lines += filled(step.then if step.when(facts) else step.otherwise, facts)
        elif not step.startswith(other):
            with suppress(KeyError):
                line = step.removeprefix(own).format_map(facts)
                lines.append(f"    {line[2:]}" if line.startswith("$ ") else line)
    return lines
