"""An egglog e-graph with the rules compiled in."""

from __future__ import annotations

import itertools
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from cachetools import LRUCache

from zyxc.egraph.egglog.bindings import EgglogError, new_egraph
from zyxc.egraph.egglog.syntax import Expression, Group, located, quoted, write
from zyxc.egraph.egglog.terms import CONSTRUCTORS, Field
from zyxc.egraph.relations import COMPUTED, answer
from zyxc.egraph.rules.files import Rule, RuleFile
from zyxc.errors import ZyxcError

_RULESETS = ("load", "simplify", "grow", "user")
_QUESTION_WIDTH = max(map(len, COMPUTED.values()))
# All terms are loaded through the table `Row`, which has this many argument columns of each sort.
_ROW_LAYOUT = {"Tensor": 3, "i64": 4, "String": 3}
_CACHED_ENGINES = 4


class _EngineCache(threading.local):
    """Compiling the rules is slow, so engines are reused. An e-graph belongs to one thread."""

    def __init__(self) -> None:
        self.engines: LRUCache[object, Engine] = LRUCache(_CACHED_ENGINES)


_cache = _EngineCache()


@contextmanager
def empty_engine(files: tuple[RuleFile, ...], disable: frozenset[str]) -> Iterator[Engine]:
    """An engine that holds no terms yet. One that saw an error is not used again."""
    key = files, disable, os.getpid()  # A forked child cannot use its parent's.
    engine = _cache.engines.pop(key, None) or Engine(files, disable)
    with engine.scope():
        yield engine
    _cache.engines[key] = engine


class Engine:
    """Runs rulesets, and computes in Python the relations that their queries ask for."""

    def __init__(self, files: Sequence[RuleFile], disable: frozenset[str]) -> None:
        self.graph = new_egraph()
        self._sorts: dict[Expression, Group] = {}
        self._names: dict[str, str] = {}
        self._user_names: set[str] = set()
        self._rule_count = 0
        self._answered: set[tuple[str, ...]] = set()
        self._folder = ""
        self.fired: Counter[str] = Counter()

        for ruleset in _RULESETS:
            self.graph.execute(f"(ruleset {ruleset})")
        self.graph.execute(f"(relation Asked (String{' String' * _QUESTION_WIDTH}))")
        for file in files:
            self._compile(file, disable)
        self._compile_loader()

    def _compile(self, file: RuleFile, disable: frozenset[str]) -> None:
        for entry in file.entries:
            try:
                if not isinstance(entry, Rule):
                    self.graph.execute(write(entry.command))
                    match entry.command:
                        case ("relation" | "constructor", name, tuple(sorts), *_):
                            self._sorts[name] = sorts
                elif entry.name not in disable:
                    actions = (*entry.actions, *self._provenance_actions(entry))
                    self._add_rule(entry.query, actions, entry.ruleset, entry.name)
                    self._add_questions(entry)
                    if entry.ruleset == "user" and entry.name:
                        self._user_names.add(entry.name)
            except EgglogError as error:
                reason = str(error).strip().splitlines()[-1]
                raise located(file.origin, entry.line, f"egglog refuses this: {reason}") from None

    def _provenance_actions(self, rule: Rule) -> Iterator[Group]:
        """For each union in a fast rule, an action that records the new operands in `FastMatch`."""
        for action in rule.actions if rule.is_fast and rule.name else ():
            match action:
                case ("union", value, term) | ("Proposed", _, value, term):
                    head, *arguments = (term,) if isinstance(term, str) else term
                    typed = zip(arguments, self._sorts.get(head, ()), strict=False)
                    operands = [argument for argument, sort in typed if sort == "Tensor"]
                    unused = [value] * (_ROW_LAYOUT["Tensor"] - len(operands))
                    yield "FastMatch", quoted(str(rule.name)), value, *operands, *unused

    def _add_rule(
        self, query: Group, actions: Group, ruleset: str, name: str | None = None
    ) -> None:
        self._rule_count += 1
        key = str(self._rule_count)
        if name is not None:
            self._names[key] = name
        self.graph.execute(
            write(("rule", query, actions, ":ruleset", ruleset, ":name", quoted(key)))
        )

    def _add_questions(self, rule: Rule) -> None:
        """Add a rule for each computed relation in the query, to put its arguments in `Asked`."""
        for position, fact in enumerate(rule.query):
            match fact:
                case (str(relation), *columns) if relation in COMPUTED:
                    given = zip(columns, self._sorts[relation], COMPUTED[relation], strict=False)
                    texts = [("to-string", at) if sort == "i64" else at for at, sort, _ in given]
                    blanks = ['""'] * (_QUESTION_WIDTH - len(texts))
                    question = ("Asked", quoted(relation), *texts, *blanks)
                    self._add_rule(rule.query[:position], (question,), rule.ruleset)

    def _compile_loader(self) -> None:
        """Declare the tables through which numbered terms, and facts about them, are loaded."""
        columns = {sort: [f"{sort}-{at}" for at in range(n)] for sort, n in _ROW_LAYOUT.items()}
        sorts = " ".join(
            "i64" if sort == "Tensor" else sort for sort, names in columns.items() for _ in names
        )
        self.graph.execute("(constructor Id (i64) Tensor)")
        self.graph.execute(f"(relation Row (String i64 String String {sorts}))")
        for constructor in (*CONSTRUCTORS, "Opaque"):
            unused = {sort: iter(names) for sort, names in columns.items()}
            arguments = (
                ("Id", next(unused["Tensor"])) if sort == "Tensor" else next(unused[str(sort)])
                for sort in self._sorts[constructor]
            )
            row = ("Row", quoted(constructor), "n", "s", "d", *itertools.chain(*columns.values()))
            actions = (
                ("union", ("Id", "n"), (constructor, *arguments)),
                ("set", ("shape", ("Id", "n")), "s"),
                ("set", ("dtype", ("Id", "n")), "d"),
            )
            self._add_rule((row,), actions, "load")
        self.graph.execute("(relation SteadyRow (i64))")
        self._add_rule((("SteadyRow", "n"),), (("Steady", ("Id", "n")),), "load")
        self.graph.execute("(relation ProposedRow (String i64 i64))")
        proposal = ("Proposed", "name", ("Id", "a"), ("Id", "b"))
        self._add_rule((("ProposedRow", "name", "a", "b"),), (proposal,), "load")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Roll back everything that is added inside the block."""
        outside = self._answered, self.fired, self._folder
        self._answered, self.fired = set(self._answered), Counter()
        self.graph.execute("(push)")
        with tempfile.TemporaryDirectory(prefix="zyxc-egraph-") as self._folder:
            yield
        self.graph.execute("(pop)")
        self._answered, self.fired, self._folder = outside

    def insert(self, relation: str, rows: Iterable[Sequence[Field]]) -> None:
        """Add rows through a file, which is far faster than one command for each."""
        text = "".join(["\t".join(map(str, row)) + "\n" for row in rows])
        if text:
            path = os.path.join(self._folder, "rows")
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
            self.graph.execute(f"(input {relation} {quoted(path)})")
            os.unlink(path)

    @staticmethod
    def row(
        number: int,
        constructor: str,
        operands: Sequence[int],
        fields: Sequence[Field],
        tensor_type: tuple[str, str],
    ) -> list[Field]:
        """Encode a term for the table `Row`. `tensor_type` is its shape and dtype."""
        numbers = [field for field in fields if not isinstance(field, str)]
        texts = [field for field in fields if isinstance(field, str)]
        row: list[Field] = [constructor, number, *tensor_type]
        by_sort: tuple[Sequence[Field], ...] = (operands, numbers, texts)
        for given, width in zip(by_sort, _ROW_LAYOUT.values(), strict=True):
            row += [*given, *[0] * (width - len(given))]
        return row

    def run(self, ruleset: str) -> bool:
        """Apply a ruleset once and compute the relations it asked for. True if anything changed."""
        try:
            updated, matches = self.graph.run(ruleset)
        except EgglogError as error:
            suspects = ", ".join(sorted(self._user_names)) or "none"
            raise ZyxcError(
                f"a rule failed in egglog: {error}. Correct it, or leave it out with disable=; "
                f"rules loaded from files: {suspects}"
            ) from None
        for key, count in matches.items():
            if count and key in self._names:
                self.fired[self._names[key]] += count
        if updated and self.graph.size("Asked") > len(self._answered):
            self._answer()
        return updated

    def _answer(self) -> None:
        rows: dict[str, list[tuple[Field, ...]]] = {}
        for relation, *given, _ in self.graph.rows("Asked"):
            if (question := (relation, *given)) not in self._answered:
                self._answered.add(question)
                row = answer(relation, tuple(given[: len(COMPUTED[relation])]))
                if row is not None:
                    rows.setdefault(relation, []).append(row)
        for relation in sorted(rows):
            self.insert(relation, rows[relation])
