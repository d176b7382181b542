"""Reading a user's egglog file, and confining it to what a rule may do."""

import codecs
import os
import re
from pathlib import Path

from zyxc.egraph.rulefiles import Declaration, Rule, RuleFile, parse
from zyxc.egraph.syntax import Expression, Group, located, quoted, write
from zyxc.egraph.terms import float_text
from zyxc.errors import FormatError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LIST = re.compile(r'"\[[-\d, ]*\]"')
_FLOAT = re.compile(r'"[-+]?(?=.*[.eE])(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"')
_FORBIDDEN_ACTIONS = ("delete", "subsume", "panic", "extract")


def read_rules(path: str | os.PathLike[str]) -> RuleFile:
    """The rules of an egglog file. One without a `:name` is called `stem:line`."""
    origin, data = os.fspath(path), Path(path).read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise located(origin, line, "this is not UTF-8 text; save the file as UTF-8") from None

    stem = re.sub(r"[^\w.+-]", "-", Path(path).stem).lstrip(".+-") or "rules"
    tables: set[Expression] = set()
    entries: list[Declaration | Rule] = []
    for entry in parse(re.sub(r"\r\n?", "\n", text), origin).entries:
        try:
            if isinstance(entry, Rule):
                entries.append(_confined(entry, entry.name or f"{stem}:{entry.line}", tables))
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


def _confined(rule: Rule, name: str, tables: set[Expression]) -> Rule:
    if rule.ruleset not in ("simplify", "fuse"):
        raise ValueError(f"the only ruleset to choose is fuse, got {rule.ruleset}; leave it out")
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
    ruleset = "fuse" if rule.ruleset == "fuse" else "user"
    return Rule(rule.line, name, ruleset, _normalized(rule.query), tuple(actions))


def _normalized(group: Group) -> Group:
    """With "[1, 0]", "2.0" and "1e-5" as terms spell them, since strings match exactly."""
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
