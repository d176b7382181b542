"""Keeping the passwords of database URLs out of whatever is printed."""

import re
from collections.abc import Iterable

_MASK = "***"
# A password may hold any character, so each of these takes too much rather than too little.
_IN_USER_INFO = re.compile(r"(:/+[^:@\s]*:).*(?=@)", re.DOTALL)
_IN_PARAMETER = re.compile(r"((?:password|passwd|pwd|secret)(?:=|%3D)).*", re.DOTALL | re.I)
_WITHOUT_HOST = re.compile(r"(postgres[\w+]*:/+[^:@\s\[]*:)(?!\d+\b)[^@]*$", re.I)


def without_passwords(text: str, known: Iterable[str] = ()) -> str:
    """`text` less the `known` passwords, and less anything that looks like one.

    >>> without_passwords("no file 'postgresql:/ada:p@ss w0rd@db/farm'")
    "no file 'postgresql:/ada:***@db/farm'"
    >>> without_passwords("postgresql://db/farm?password=hunter2")
    'postgresql://db/farm?password=***'
    """
    for password in sorted(filter(None, known), key=len, reverse=True):
        text = text.replace(password, _MASK)
    for pattern in (_IN_PARAMETER, _IN_USER_INFO, _WITHOUT_HOST):
        text = pattern.sub(rf"\1{_MASK}", text)
    return text
