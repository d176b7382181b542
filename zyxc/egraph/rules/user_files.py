"""Reading a user's .egg file, and rejecting the commands that a user's rule may not use."""

import os
import re
from pathlib import Path

from zyxc.egraph.egglog.syntax import Expression, Group, located, quoted, write
from zyxc.egraph.egglog.terms import float_text
from zyxc.egraph.rules.files import Declaration, Rule, RuleFile, parse
from zyxc.errors import FormatError
from zyxc.files import decode_text

_LIST = re.compile(r'"\[[-\d, ]*\]"')
_FLOAT = re.compile(r'"[-+]?(?=.*[.eE])(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"')
_FORBIDDEN_ACTIONS = ("delete", "subsume", "panic", "extract")


def read_rules(path: str | os.PathLike[str]) -> RuleFile:
    """The rules of an egglog file. One without a `:name` is called `stem:line`."""
    origin = os.fspath(path)
    text = decode_text(Path(path).read_bytes(), origin)
    stem = re.sub(r"[^\w.+-]", "-", Path(path).stem).lstrip(".+-") or "rules"
    tables: set[Expression] = set()
    entries: list[Declaration | Rule] = []
    for entry in parse(text, origin).entries:
        try:
            if isinstance(entry, Rule):
                entries.append(_restricted(entry, entry.name or f"{stem}:{entry.line}", tables))
            else:
                entries.append(entry._replace(command=_declared(entry.command, tables)))
        except ValueError as problem:
            raise located(origin, entry.line, str(problem)) from None
    rules = RuleFile(origin, tuple(entries))
    if not rules.names:
        raise FormatError(f"{origin} holds no rules; write one with rewrite, birewrite or rule")
    return rules


def _declared(command: Group, tables: set[Expression]) -> Group:
    match command:
        case ("relation" | "function", str(name), *_):
            tables.add(name)
        case (str(name), *_) if name in tables:
            pass
        case ("set", (str(name), *_), _) if name in tables:
            pass
        case _:
            raise ValueError(
                f"{write(command[:1])} is not supported; a rule file holds rewrite, birewrite, "
                "rule, relation and function commands, and rows of its own relations"
            )
    return _normalized(command)


def _restricted(rule: Rule, name: str, tables: set[Expression]) -> Rule:
    if rule.ruleset != "simplify":
        raise ValueError(f"a rule cannot choose its ruleset, got {rule.ruleset}; leave it out")
    actions: list[Expression] = []
    for action in _normalized(rule.actions):
        match action:
            case ("union", left, right):
                actions.append(("Proposed", quoted(name), left, right))
            case (str(verb), *_) if verb in _FORBIDDEN_ACTIONS:
                raise ValueError(f"{verb} is not supported; a rule may only add terms and facts")
            case ("set", (str(table), *_), _) if table not in tables:
                raise ValueError(f"a rule may set only its own file's functions, not {table}")
            case _:
                actions.append(action)
    return Rule(rule.line, name, "user", _normalized(rule.query), tuple(actions), rule.is_fast)


def _normalized(group: Group) -> Group:
    """Respell "[1, 0]", "2.0" and "1e-5" as terms do, since egglog compares strings exactly."""
    parts: list[Expression] = []
    for part in group:
        if not isinstance(part, str):
            parts.append(_normalized(part))
        elif part.startswith("py-"):
            raise ValueError(f"{part} is not supported, since a rule file may not run Python")
        elif _LIST.fullmatch(part):
            parts.append(part.replace(" ", ""))
        elif _FLOAT.fullmatch(part):
            parts.append(quoted(float_text(float(part.strip('"')))))
        else:
            parts.append(part)
    return tuple(parts)
