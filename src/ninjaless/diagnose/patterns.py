"""A small pattern language that sees through what pasting does to a log, and a search that is quick on a huge one.

Text matches itself, in either case. A space is any white space, `/` any slash, and `'` any quotation mark or none.
Underscores may be missing, since Markdown eats them. `*` is a stretch of one line, `<a|b>` a choice, `^` the start of
a line and `$` the end of a word. `{name}` captures what `CAPTURES` allows; no other text enters a fix's command.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ninjaless.diagnose.reading import Piece, inert

_VERSION, _NAME = r"\d{1,2}\.\d{1,2}(?!\d)", r"[a-z0-9_][a-z0-9_.+-]{0,60}"
CAPTURES = {
    **dict.fromkeys(("cuda", "torch_cuda", "needed_cuda", "python", "glibc", "capability"), _VERSION),
    **dict.fromkeys(("torch", "version", "glibcxx"), r"\d{1,2}\.\d{1,2}(?:\.\d{1,2})?"),
    **dict.fromkeys(("gcc", "max_gcc", "min_gcc", "clang", "standard", "major"), r"\d{1,2}(?!\d)"),
    "cuda_tag": r"(?:1\d\d|[89]\d)(?!\d)",  # a wheel's "cu12" names no release
    "python_tag": r"\d{2,3}(?!\d)",
    **dict.fromkeys(("arch", "target"), r"\d{2,3}[af]?"),
    **dict.fromkeys(("library", "module", "name"), _NAME),
    "release": r"\d{1,2}\.\d{1,2}\.\d{1,2}(?:\.post\d{1,2})?",
    "msvc": r"\d\d(?!\d)",
    "header": r"[a-z0-9_][a-z0-9_./\\+-]{0,120}",
    "symbol": r"[a-z0-9_]{3,600}",
    "status": r"-?[1-9]\d{0,9}",
    "number": r"\d{1,7}(?!\d)",
}
_PREFIXES = r"(?:(?:#\d+ \d+\.\d+|\d{4}-\d\d-\d\dt[\d:.]+z|│)\s{1,80}){0,2}"  # of a line: Docker's, CI's, uv's
_SPECIAL = {
    " ": rf"\s{{1,80}}{_PREFIXES}",
    "*": r"[^\n]{0,160}?",
    "'": r"""(?:\\?["'`]|[^\x00-\x7f]{1,3})?""",
    "_": r"\\?_?",
    "/": r"[/\\]{1,2}",
    "<": "(?:",
    "|": "|",
    ">": ")",
    "^": rf"(?<![^\n\r]){_PREFIXES}",
    "$": r"(?![a-z0-9_])",
}
_MOST_MATCHES, _MOST_REPEATS = 200, 10  # of a pattern with captures, and of one without
_SHOWN, _KEPT = 200, 2000  # characters of its line, on each side of a match
_SAMPLE, _REACH = 2**17, 160
_PASS = 300  # a pass over a piece takes as long as looking around this many places


class Match(NamedTuple):
    line: int
    position: int  # only for ordering
    before: str
    text: str
    after: str
    captures: dict[str, str]

    @property
    def surroundings(self) -> str:
        return self.before[-_SHOWN:] + self.text + self.after[:_SHOWN]

    def shares_a_line_with(self, other: Match) -> bool:
        """They must also be near each other, since a whole log may be pasted as one line."""
        return self.line == other.line and abs(self.position - other.position) < _SHOWN

    def evidence(self, redact: Callable[[str], str]) -> str:
        """Its line, redacted whole and then cut."""
        line = redact(inert(self.before + self.text + self.after))
        start, end = (len(redact(inert(part))) for part in (self.before, self.before + self.text))
        start, end = max(min(start, len(line)) - _SHOWN, 0), end + _SHOWN
        return "..." * (start > 0) + line[start:end] + "..." * (end < len(line))


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    def translated(part: str) -> str:
        if len(part) > 1:
            return f"(?P<{part[1:-1]}>{CAPTURES[part[1:-1]]})"
        return _SPECIAL.get(part, re.escape(part))

    return re.compile("".join(map(translated, re.findall(r"\{\w+\}|.", pattern.lower()))))


@functools.cache
def _requirements(pattern: str) -> list[list[list[str]]]:
    """Choices between lists of words. A match holds all the words of one list from each."""
    plain = re.sub(r"\{\w+\}", "*", pattern.lower())
    choices = [[re.sub(r"<.*?>", "*", plain)], *(choice.split("|") for choice in re.findall(r"<(.*?)>", plain))]
    return list(filter(all, ([_words(option) for option in choice] for choice in choices)))


def _words(text: str) -> list[str]:
    """Its literal words, with any space beside them. The longest come first, being the likeliest to be absent."""
    return sorted(re.findall(r" ?[^\s*'_/^$]+ ?", text.replace(" ", "  ")), key=len, reverse=True)


def _places(text: str, word: str) -> list[int]:
    """Where the word occurs, skipping any place within `_REACH` of the one before."""
    places, at = [], text.find(word)
    while at >= 0:
        places.append(at)
        at = text.find(word, at + _REACH)
    return places


def _stretches(places: Iterable[int], reach: int) -> list[list[int]]:
    stretches: list[list[int]] = []
    for at in sorted(places):
        if not stretches or stretches[-1][1] < at - reach:
            stretches.append([max(at - reach, 0), 0])
        stretches[-1][1] = at + _REACH + reach
    return stretches


class _Haystack:
    """Regular expressions are too slow for 100 MB, so they only look around a word that a match must hold."""

    def __init__(self, text: str) -> None:
        self._text = text.replace("İ", "I").lower() + "\n"  # lowering İ would change the length
        lines = "\n".join(set(self._text.split("\n")))
        vocabulary = " ".join(["", *set(lines.split()), ""])  # mostly far shorter than the text
        letters = frozenset(vocabulary)
        self._has = functools.cache(lambda word: letters.issuperset(word) and word in vocabulary)
        self._frequency = functools.cache(self._text[:_SAMPLE].count)
        self._places: dict[str, list[int]] = {}

    def _cost(self, word: str) -> int:
        """The estimated cost of searching around this word, as a number of places."""
        if word in self._places:
            return len(self._places[word])
        return _PASS + self._frequency(word) * len(self._text) // _SAMPLE

    def matches(self, pattern: str) -> Iterator[re.Match[str]]:
        possible = []
        for choice in _requirements(pattern):
            possible.append([words for words in choice if all(map(self._has, words))])
            if not possible[-1]:
                return
        anchors = ({min(map(str.strip, words), key=self._cost) for words in choice} for choice in possible)
        rarest = min(anchors, key=lambda words: sum(map(self._cost, words)))
        reach = 700 if "{symbol}" in pattern else _REACH * (1 + pattern.count("*"))  # of a match, from one of its words
        self._places |= {word: _places(self._text, word) for word in rarest - self._places.keys()}
        for start, stop in _stretches((at for word in rarest for at in self._places[word]), reach):
            yield from _compiled(pattern).finditer(self._text, start, stop)


def search(pieces: Iterable[Piece], patterns: Iterable[str]) -> dict[str, list[Match]]:
    """For each pattern that occurs, its first match for each set of captured values, or else its first few."""
    allowance = {pattern: _MOST_MATCHES if "{" in pattern else _MOST_REPEATS for pattern in patterns}
    found: dict[str, dict[object, Match]] = {}
    offset = 0
    for piece in pieces:
        haystack = _Haystack(piece.text)
        for pattern in filter(allowance.get, allowance):
            for match in itertools.islice(haystack.matches(pattern), allowance[pattern]):
                allowance[pattern] -= 1
                if (key := match.groups() or offset + match.start()) not in found.setdefault(pattern, {}):
                    found[pattern][key] = _located(match, piece, offset)
        offset += len(piece.text)
    return {pattern: list(matches.values()) for pattern, matches in found.items()}


def _located(match: re.Match[str], piece: Piece, offset: int) -> Match:
    text, start, end = piece.text, match.start(), match.end()
    before = re.split("[\r\n]", text[max(start - _KEPT, 0) : start])[-1]
    after = re.split("[\r\n]", text[end : end + _KEPT])[0]
    # A word that is cut in two may be half a secret.
    before = re.sub(r"^\S*", "...", before) if len(before) == _KEPT else before
    after = re.sub(r"(?<!\S)\S*$", "...", after, count=1) if len(after) == _KEPT else after
    captures = {name: text[slice(*match.span(name))] for name, value in match.groupdict().items() if value}
    checked = {name: value if value.isascii() else match[name] for name, value in captures.items()}
    return Match(piece.first_line + text.count("\n", 0, start), offset + start, before, text[start:end], after, checked)
