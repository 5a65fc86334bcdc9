"""A JAX function as a flat list of steps, apart from its numbers, so that functions of one form share a compilation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

# These only wrap another function, under the parameter that is named.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


class Step(NamedTuple):
    """One primitive. `inputs` and `outputs` number the program's values, and `dtype` is that of its first output."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dtype: Any

    @property
    def name(self) -> str:
        return self.primitive.name

    def apply(self, *operands: Any, **changes: Any) -> Any:
        return self.primitive.bind(*operands, **dict(self.params) | changes)

    def listed(self, result: Any) -> Sequence[Any]:
        return result if self.primitive.multiple_results else [result]


class Program(NamedTuple):
    """Value 0 is the point, which has `dtype`. `given` are the other arguments and then the constants."""

    steps: tuple[Step, ...]
    given: tuple[int, ...]
    result: int
    dtype: Any

    def run(self, point: Any, given: Sequence[Any]) -> Any:
        """The function itself, in its own precision."""
        values = {0: point.astype(self.dtype), **dict(zip(self.given, given, strict=True))}
        for step in self.steps:
            results = step.listed(step.apply(*(values[slot] for slot in step.inputs)))
            values.update(zip(step.outputs, results, strict=True))
        return values[self.result]


def program_of(function: Callable[..., Any], point: jax.ShapeDtypeStruct, *others: Any) -> tuple[Program, list[Any]]:
    """The steps that a function's one result needs, and the constants that it reads."""
    steps: list[Step] = []
    constants: dict[int, Any] = {}
    count = 1 + len(others)

    def new_slots(number: int) -> range:
        nonlocal count
        return range(count, count := count + number)

    def constant(value: Any) -> int:
        (slot,) = new_slots(1)
        constants[slot] = value
        return slot

    def inline(jaxpr: Any, inputs: Sequence[int]) -> list[int]:
        body = getattr(jaxpr, "jaxpr", jaxpr)
        slots = dict(zip(body.invars, inputs, strict=True))
        slots.update(zip(body.constvars, map(constant, getattr(jaxpr, "consts", ())), strict=True))

        def slot_of(atom: Any) -> int:
            is_literal: bool = isinstance(atom, Literal)
            return constant(np.asarray(atom.val, atom.aval.dtype)) if is_literal else slots[atom]

        for equation in body.eqns:
            operands, outputs = tuple(map(slot_of, equation.invars)), tuple(new_slots(len(equation.outvars)))
            if equation.primitive.name in _CALLS:
                outputs = tuple(inline(equation.params[_CALLS[equation.primitive.name]], operands))
            elif outputs:
                params, dtype = tuple(equation.params.items()), equation.outvars[0].aval.dtype
                steps.append(Step(equation.primitive, params, operands, outputs, dtype))
            slots.update(zip(equation.outvars, outputs, strict=True))
        return list(map(slot_of, body.outvars))

    # JAX would remember the trace of the function itself, though what it reads may have changed.
    (result,) = inline(jax.make_jaxpr(lambda *arguments: function(*arguments))(point, *others), range(count))
    needed, kept = {result}, list[Step]()
    for step in reversed(steps):
        if needed.intersection(step.outputs):
            needed.update(step.inputs)
            kept.append(step)
    read = [slot for slot in constants if slot in needed]
    program = Program(tuple(reversed(kept)), (*range(1, 1 + len(others)), *read), result, point.dtype)
    return program, [constants[slot] for slot in read]
