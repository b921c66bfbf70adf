"""From a log to its causes."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from ninjaless.diagnose import environment, patterns, reading
from ninjaless.diagnose.environment import Facts
from ninjaless.diagnose.patterns import Match
from ninjaless.diagnose.rules import KNOWN, NO_CAUSE, UNRECOGNIZED
from ninjaless.diagnose.rules.schema import Rule

_SUCCESSES = (
    "successfully <installed|built>",
    "finished processing dependencies",
    "<installed|built> {number} package",
)
_CONTEXT = {
    # Which program Windows could not start: the later of these wins.
    "/bin/nvcc": {"failed_step": "nvcc"},
    "failed: *.<o|obj> cl ": {"failed_step": "cl"},
    "failed: *.cuda.o": {"failed_step": "nvcc"},
    "<-i:/|:/include >": {"lists_cuda_homes": "yes"},
    "running build_ext": {"builds_extension": "yes"},
    "guessing wheel url": {"guesses_wheel": "yes"},
}
_PATTERNS = (
    *(sign.pattern for rule in (*KNOWN, UNRECOGNIZED, NO_CAUSE) for sign in rule.signs),
    *environment.PATTERNS,
    *_SUCCESSES,
    *_CONTEXT,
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


def explain_text(text: str, redact: Callable[[str], str] = str) -> Explanation:
    return explain(reading.pieces(io.BytesIO(text.encode(errors="replace")), "the output"), redact)


def explain(pieces: Iterable[reading.Piece], redact: Callable[[str], str] = str) -> Explanation:
    """`redact` is applied to all that is quoted from the log."""
    found = patterns.search(pieces, _PATTERNS)
    facts = environment.facts_from(found)
    for pattern, more in _CONTEXT.items():
        facts |= more if pattern in found else {}
    findings = [_finding(hit, facts, redact) for hit in _causes(found, facts)[:_MOST_FINDINGS]]
    if findings and "package" in facts:
        findings[0] = findings[0]._replace(fix=f"{findings[0].fix}\n{_replacement(facts)}")
    return Explanation(findings, environment.described(facts))


def _hits(rules: Iterable[Rule], found: Mapping[str, list[Match]], facts: Facts) -> list[_Hit]:
    hits = [
        _Hit(rule, match, sign.confidence)
        for rule in rules
        for sign in rule.signs
        for match in found.get(sign.pattern, ())
        if rule.when(facts | match.captures)
    ]
    return sorted(
        hits,
        key=lambda hit: (("high", "medium", "low").index(hit.confidence), hit.match.position, -len(hit.match.captures)),
    )


def _causes(found: Mapping[str, list[Match]], facts: Facts) -> list[_Hit]:
    known, unknown, wrappers = (_hits(rules, found, facts) for rules in (KNOWN, [UNRECOGNIZED], [NO_CAUSE]))
    last_success = max((match.position for pattern in _SUCCESSES for match in found.get(pattern, ())), default=-1)
    if not wrappers:  # what a build got past was no cause
        known, unknown = ([hit for hit in hits if hit.match.position > last_success] for hits in (known, unknown))
    if firm := [hit for hit in known if hit.confidence != "low"]:
        explained = {code for hit in firm for code in hit.rule.explains}
        return list(_first_of_each_code(hit for hit in firm if hit.rule.code not in explained))
    compiler_errors = [hit for hit in unknown if hit.confidence != "low"]
    if known and not compiler_errors:
        return known[:1]
    return [
        hit._replace(confidence="low")
        for hit in unknown[:1] or sorted(wrappers, key=lambda hit: hit.match.position)[:1]
    ]


def _first_of_each_code(hits: Iterable[_Hit]) -> Iterator[_Hit]:
    seen = set()
    for hit in hits:
        if hit.rule.code not in seen:
            seen.add(hit.rule.code)
            yield hit


def _finding(hit: _Hit, facts: Facts, redact: Callable[[str], str]) -> Finding:
    known = environment.with_advice(facts | {name: redact(value) for name, value in hit.match.captures.items()})
    cause, fix = filled(hit.rule.cause, known)[0], "\n".join(filled(hit.rule.fix, known))
    return Finding(hit.rule.code, hit.match.line, hit.match.evidence(redact), redact(cause), fix, hit.confidence)


def filled(templates: Iterable[str], facts: Mapping[str, str]) -> list[str]:
    """Those for this system whose facts are known."""
    other, own = ("Linux: ", "Windows: ") if facts.get("system") == "Windows" else ("Windows: ", "Linux: ")
    lines = []
    for template in templates:
        with suppress(KeyError):
            line = template.removeprefix(own).format_map(facts)
            lines += [] if template.startswith(other) else [f"    {line[2:]}" if line.startswith("$ ") else line]
    return lines


def _replacement(facts: Facts) -> str:
    spec = facts["package"] + (f"=={facts['package_version']}" if "package_version" in facts else "")
    return f"Or build nothing, since ninjaless runs {facts['package']} programs itself:\n    ninjaless provide {spec}"
