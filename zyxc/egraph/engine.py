"""An egglog e-graph with the rules compiled in."""

from __future__ import annotations

import itertools
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from zyxc.egraph.library import Handle
from zyxc.egraph.relations import COMPUTED, answer
from zyxc.egraph.rulefiles import Rule, RuleFile
from zyxc.egraph.syntax import Expression, Group, located, quoted, write
from zyxc.egraph.terms import CONSTRUCTORS, Field
from zyxc.errors import ZyxcError

_RULESETS = ("load", "simplify", "grow", "user", "match", "fuse")
_QUESTION_WIDTH = max(map(len, COMPUTED.values()))
# One table carries every term in, with this many columns for the arguments of each sort.
_ROW_LAYOUT = {"Tensor": 3, "i64": 4, "String": 3}
_ENGINES_KEPT = 4


class _Idle(threading.local):
    """Compiling the rules takes far longer than a small graph, and an e-graph has one thread."""

    def __init__(self) -> None:
        self.engines: dict[tuple[tuple[RuleFile, ...], frozenset[str]], Engine] = {}


_idle = _Idle()


@contextmanager
def empty_engine(files: tuple[RuleFile, ...], disable: frozenset[str]) -> Iterator[Engine]:
    """An engine that holds no terms yet. One that saw an error is not used again."""
    engine = _idle.engines.pop((files, disable), None)
    if engine is None or not engine.handle.is_usable:
        engine = Engine(files, disable)
    with engine.scope():
        yield engine
    _idle.engines[files, disable] = engine
    if len(_idle.engines) > _ENGINES_KEPT:
        del _idle.engines[next(iter(_idle.engines))]


class Engine:
    """Runs rulesets, and answers the questions that their queries put to Python."""

    def __init__(self, files: Sequence[RuleFile], disable: frozenset[str]) -> None:
        self.handle = Handle()
        self._graph = self.handle.graph
        self._sorts: dict[Expression, Group] = {}
        self._names: dict[str, str] = {}
        self._user_names: set[str] = set()
        self._rule_count = 0
        self._answered: set[tuple[Any, ...]] = set()
        self._folder = ""
        self.fired: Counter[str] = Counter()

        for ruleset in _RULESETS:
            self._execute(f"(ruleset {ruleset})")
        self._execute(f"(relation Asked (String{' String' * _QUESTION_WIDTH}))")
        for file in files:
            self._compile(file, disable)
        self._compile_loader()

    def _execute(self, command: str) -> Any:
        # The parser is quadratic in the length of its text, so it gets one command at a time.
        return self._graph.run_program(*self._graph.parse_program(command))

    def _compile(self, file: RuleFile, disable: frozenset[str]) -> None:
        for entry in file.entries:
            try:
                if not isinstance(entry, Rule):
                    self._execute(write(entry.command))
                    match entry.command:
                        case ("relation" | "constructor", name, tuple(sorts), *_):
                            self._sorts[name] = sorts
                elif entry.name not in disable:
                    self._add_rule(entry.query, entry.actions, entry.ruleset, entry.name)
                    self._add_questions(entry)
                    if entry.ruleset == "user" and entry.name:
                        self._user_names.add(entry.name)
            except self.handle.error as error:
                reason = str(error).strip().splitlines()[-1]
                raise located(file.origin, entry.line, f"egglog refuses this: {reason}") from None

    def _add_rule(
        self, query: Group, actions: Group, ruleset: str, name: str | None = None
    ) -> None:
        self._rule_count += 1
        key = str(self._rule_count)
        if name is not None:
            self._names[key] = name
        self._execute(write(("rule", query, actions, ":ruleset", ruleset, ":name", quoted(key))))

    def _add_questions(self, rule: Rule) -> None:
        """For each computed relation in a query, ask about whatever the facts before it match."""
        for position, fact in enumerate(rule.query):
            match fact:
                case (str(relation), *columns) if relation in COMPUTED:
                    given = zip(columns, self._sorts[relation], COMPUTED[relation], strict=False)
                    texts = [("to-string", at) if sort == "i64" else at for at, sort, _ in given]
                    blanks = ['""'] * (_QUESTION_WIDTH - len(texts))
                    question = ("Asked", quoted(relation), *texts, *blanks)
                    self._add_rule(rule.query[:position], (question,), rule.ruleset)

    def _compile_loader(self) -> None:
        """Declare the tables that terms and facts about them come in by, keyed by number."""
        columns = {sort: [f"{sort}-{at}" for at in range(n)] for sort, n in _ROW_LAYOUT.items()}
        sorts = " ".join(
            "i64" if sort == "Tensor" else sort for sort, names in columns.items() for _ in names
        )
        self._execute("(constructor Id (i64) Tensor)")
        self._execute(f"(relation Row (String i64 String String {sorts}))")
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
        self._execute("(relation SteadyRow (i64))")
        self._add_rule((("SteadyRow", "n"),), (("Steady", ("Id", "n")),), "load")
        self._execute("(relation ProposedRow (String i64 i64))")
        proposal = ("Proposed", "name", ("Id", "a"), ("Id", "b"))
        self._add_rule((("ProposedRow", "name", "a", "b"),), (proposal,), "load")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Whatever is added inside is forgotten afterwards."""
        outside = self._answered, self.fired, self._folder
        self._answered, self.fired = set(self._answered), Counter()
        self._execute("(push)")
        with tempfile.TemporaryDirectory(prefix="zyxc-egraph-") as self._folder:
            yield
        self._execute("(pop)")
        self._answered, self.fired, self._folder = outside

    def insert(self, relation: str, rows: Iterable[Sequence[Field]]) -> None:
        """Add rows by way of a file, which is far quicker than a command for each."""
        text = "".join(["\t".join(map(str, row)) + "\n" for row in rows])
        if text:
            path = os.path.join(self._folder, "rows")
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
            self._execute(f"(input {relation} {quoted(path)})")
            os.unlink(path)

    @staticmethod
    def row(
        number: int,
        constructor: str,
        operands: Sequence[int],
        fields: Sequence[Field],
        form: tuple[str, str],
    ) -> list[Field]:
        """A term as the table `Row` takes it. `form` is its shape and dtype."""
        numbers = [field for field in fields if not isinstance(field, str)]
        texts = [field for field in fields if isinstance(field, str)]
        row: list[Field] = [constructor, number, *form]
        by_sort: tuple[Sequence[Field], ...] = (operands, numbers, texts)
        for given, width in zip(by_sort, _ROW_LAYOUT.values(), strict=True):
            row += [*given, *[0] * (width - len(given))]
        return row

    def run(self, ruleset: str) -> bool:
        """Apply a ruleset once and answer its questions. True if that changed anything."""
        try:
            report = self._execute(f"(run {ruleset} 1)")[0].report
        except self.handle.error as error:
            suspects = ", ".join(sorted(self._user_names)) or "none"
            raise ZyxcError(
                f"a rule failed in egglog: {error}. Correct it, or leave it out with disable=; "
                f"rules loaded from files: {suspects}"
            ) from None
        for key, count in report.num_matches_per_rule.items():
            if count and key in self._names:
                self.fired[self._names[key]] += count
        if report.updated and self._execute("(print-size Asked)")[0].size > len(self._answered):
            self._answer()
        return bool(report.updated)

    def _answer(self) -> None:
        rows: dict[str, list[tuple[Field, ...]]] = {}
        text = self._graph.value_to_string
        for asked in self._graph.freeze().functions["Asked"].rows:
            key = tuple(asked.inputs)
            if key not in self._answered:
                self._answered.add(key)
                relation = text(key[0])
                row = answer(relation, tuple(map(text, key[1 : 1 + len(COMPUTED[relation])])))
                if row is not None:
                    rows.setdefault(relation, []).append(row)
        for relation in sorted(rows):
            self.insert(relation, rows[relation])

    def size(self) -> int:
        """The number of rows in all tables."""
        return sum(size for _, size in self._execute("(print-size)")[0].sizes)

    def tables(self) -> Tables:
        return Tables(self._graph)


class Tables:
    """What an e-graph holds at one moment. A class is an opaque, hashable value."""

    def __init__(self, graph: Any) -> None:
        self._functions = graph.freeze().functions
        self._readers = {"i64": graph.value_to_i64, "String": graph.value_to_string}

    def sorts(self, name: str) -> list[str]:
        return list(self._functions[name].input_sorts)

    def rows(self, name: str) -> list[list[Any]]:
        """Each row's arguments, then its result."""
        table = self._functions[name]
        rows = [[*row.inputs, row.output] for row in table.rows]
        for column, sort in enumerate([*table.input_sorts, table.output_sort]):
            if read := self._readers.get(sort):
                for row in rows:
                    row[column] = read(row[column])
        return rows
