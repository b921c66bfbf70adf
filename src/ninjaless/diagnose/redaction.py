"""Taking what is private out of a line. Do it before cutting the line: half a secret is no longer recognized."""

from __future__ import annotations

import re

_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|credential|signature|(?:api|access|account|private|license)[_-]?key"
    r"|(?<![a-z])(?:pass|auth|sig|pat)(?![a-z])|(?<=[a-z0-9][_-])(?:key|pwd)(?![a-z]))"
)
_QUOTE = r"""(?:[b\\]?['"])?"""
# In quotation marks, a value may hold spaces.
_VALUE = r"""(?:(?<=")(?:\\.|[^"\\])*|(?<=')[^']*|[^\s'"]+)"""
_SECRETS = (
    (r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,30}-----|$)", "REMOVED"),
    (r"(?<=://)[^/\s]+@", ""),
    (r"(?i)(\.org/t/)[\w-]+", r"\1REMOVED"),  # a conda channel's token
    (rf"(?i)((?:authorization|cookie){_QUOTE}\s*[=:]\s*{_QUOTE})[^'\"]+", r"\1REMOVED"),
    (rf"(?i)({_NAME}[\w-]{{0,40}}{_QUOTE}\s*(?:=(?!=\d)|:(?!:))\s*{_QUOTE}){_VALUE}", r"\1REMOVED"),
    # An option and its value, in a shell or in the list that subprocess prints.
    (rf"(?i)((?<![\w-])--?[\w-]{{0,40}}{_NAME}[\w-]{{0,40}}(?:['\"],)?\s+{_QUOTE})(?!--){_VALUE}", r"\1REMOVED"),
    (
        rf"((?<![\w-])(?:-[uU]|--(?:proxy-)?user|--proxy)(?:['\"],)?[\s=]*{_QUOTE})[^\s:'\"]+:(?![/\\]){_VALUE}",
        r"\1REMOVED",
    ),
    (rf"(\b(?:login|sshpass|twine|mysql)\b.{{0,200}}?[\s'\"]-p(?:['\"],)?\s*{_QUOTE}){_VALUE}", r"\1REMOVED"),
    (rf"(?i)(\b(?:bearer|login\s+\S+\s+password|wandb\s+login)\s+{_QUOTE}){_VALUE}", r"\1REMOVED"),
    (
        r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|pypi-|npm_|dckr_pat_|nvapi-|sk-|[rs]k_live_|xox[a-z]-|A[KS]IA|AIza|ya29\."
        r"|eyJ)[\w.-]{12,}",
        "REMOVED",
    ),
)
_PERSONAL = (
    (
        r"(?i)[a-z]:[/\\]+users[/\\]+[^/\\]+?(?=[/\\]|\.\.\.|['\"]|$)"
        r"|(?:/mnt/[a-z])?/(?:home\d*|users)/[^/\s'\"]+|/root\b",
        "~",
    ),
    (r"\b[\w.-]{1,100}@[\w.-]+", "user@host"),
)


def without_secrets(line: str) -> str:
    for pattern, replacement in _SECRETS:
        line = re.sub(pattern, replacement, line)
    return line


def anonymous(line: str) -> str:
    """Also without home folders and user names."""
    line = without_secrets(line)
    for pattern, replacement in _PERSONAL:
        line = re.sub(pattern, replacement, line)
    return line
