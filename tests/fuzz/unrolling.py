"""The straight-line program that loops and branches amount to, for one set of inputs."""

import dataclasses

from zyxc import DType
from zyxc.graph import build
from zyxc.graph.interpreter import evaluate
from zyxc.graph.node import Node
from zyxc.graph.ops import Op
from zyxc.graph.program import Instruction, Program


def unrolled(program, inputs):
    """Its last output is a Bool, whose error bound is infinite if rounding may change the path."""
    path = _Path(program, inputs)
    outputs = path.follow(program, range(program.input_count))[: len(program.outputs)]
    outputs.append(path.after(path.predicates))
    return dataclasses.replace(program, instructions=tuple(path.steps), outputs=tuple(outputs))


class _Path:
    """Values are positions in `steps`."""

    def __init__(self, program, inputs):
        self.steps, self._values, self.predicates = list(program.inputs), list(inputs), []

    def follow(self, program, inputs):
        """Its outputs, then its updates."""
        moved = list(inputs)
        for step in program.instructions[program.input_count :]:
            operands = [moved[at] for at in step.operands]
            if step.op is Op.CONTROL:
                moved.append(self._control(step.attr, operands))
            elif step.op is Op.RESULT:
                moved.append(operands[0][step.attr])
            else:
                moved.append(self._add(step._replace(operands=tuple(operands))))
        self.predicates += [moved[check.failed] for check in program.checks]
        return [moved[at] for at in (*program.outputs, *(at for _, at in program.updates))]

    def _control(self, control, operands):
        (body, *_), count, tested = control.bodies, control.carry_count, []
        carries, rest, rows = operands[:count], operands[count:], {}

        def holds(predicate):
            tested.append(predicate)
            return self._values[predicate]

        if control.kind == "cond":
            results = self._call(control.bodies[0 if holds(operands[0]) else 1], operands)
        elif control.kind == "while":
            while holds(carries[0]):
                carries = self._call(body, [*carries, *rest])
            results = carries
        else:
            sequences, constants = rest[: control.sequence_count], rest[control.sequence_count :]
            for turn in range(control.length)[:: -1 if control.reverse else 1]:
                elements = [self._apply(_element, [x], turn) for x in sequences]
                given = self._call(body, [*carries, *elements, *constants])
                rows[turn], carries = given[: len(body.outputs)], given[len(body.outputs) :]
            columns = zip(*(rows[turn] for turn in sorted(rows)), strict=True)
            results = [*carries, *(self._apply(_stack, column) for column in columns)]
        self.predicates += tested
        return self._opaque(results, tested)

    def _call(self, body, inputs):
        return self.follow(body, self._opaque(inputs))

    def _opaque(self, values, predicates=()):
        """The same values, but no sum may be reordered through them.

        They are open to any value if one of `predicates` is.
        """
        flag = self.after(predicates)
        return [self._apply(_either, [flag, at]) for at in values]

    def after(self, predicates):
        flag = self._add(Instruction(Op.CONSTANT, (), (), DType.Bool, 0))
        for predicate in predicates:
            flag = self._apply(_either, [predicate, flag])
        return flag

    def _apply(self, function, operands, *arguments):
        nodes = [build.placeholder(n, *self.steps[at][2:4]) for n, at in enumerate(operands)]
        return self.follow(Program.capture(nodes, [function(*nodes, *arguments)]), operands)[0]

    def _add(self, step):
        self._values.append(evaluate(step, [self._values[at] for at in step.operands]))
        self.steps.append(step)
        return len(self.steps) - 1


def _either(flag, x):
    return Node(Op.WHERE, (build.expand(flag, x.shape), x, x), x.shape, x.dtype, None)


def _element(sequence, turn):
    return build.reshape(build.narrow(sequence, 0, turn, 1), sequence.shape[1:])


def _stack(*rows):
    return build.concat([build.reshape(row, (1, *row.shape)) for row in rows], 0)
