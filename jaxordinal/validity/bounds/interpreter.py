"""Running a `Program` on enclosures in place of arrays."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxordinal.errors import DataError
from jaxordinal.validity.bounds.chains import Chain
from jaxordinal.validity.bounds.elementwise import RULES, Rule, maximum, minimum, power
from jaxordinal.validity.bounds.enclosures import (
    EPSILON,
    Enclosure,
    aligned,
    between,
    contracted,
    exactly,
    multiplied,
    negated,
    settled,
    summed,
)
from jaxordinal.validity.bounds.programs import Program, Step

_MOST_GENERATORS = 2**22  # In one value. Beyond it, errors get no symbols of their own.
_UNITS = 4  # A rule may round a few times.

_UNCHANGED = {"copy", "stop_gradient", "name", "sharding_constraint", "convert_element_type"}
_LINEAR = {"neg", "add", "add_any", "sub"}
_SUMS = {"reduce_sum", "cumsum", "scatter-add", "reduce_window_sum"}
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_FOLDS: dict[str, Rule] = {"reduce_max": maximum, "reduce_or": maximum, "reduce_min": minimum, "reduce_and": minimum}
_FOLDS["reduce_prod"] = multiplied
_ON_WHOLE_NUMBERS = {*_LINEAR, *_SUMS, *_UNCHANGED, "mul", "select_n", "max", "min"}
_RUNNING = {"cummax": maximum, "cummin": minimum}
_COPIES = {
    *("reshape", "transpose", "broadcast_in_dim", "squeeze", "rev", "tile", "concatenate", "stack", "pad", "slice"),
    *("split", "unstack", "dynamic_slice", "dynamic_update_slice", "gather", "scatter"),
}
# Which operands are positions, and not data.
_INDICES = {"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)}
_INDICES |= dict.fromkeys(("gather", "scatter", "scatter-add"), slice(1, 2))


class UnboundedOperation(DataError):
    """A function uses an operation for which there is no rule."""


class Bounds(NamedTuple):
    """A program's result on a cell, and each coordinate's share (p,) in what enters its steps that are not linear."""

    result: Enclosure
    influence: Array


def enclose(
    program: Program, lower: Array, upper: Array, given: Sequence[Any], never: Any, *, as_computed: bool = False
) -> Bounds:
    """Bound the program's exact result for every point between two corners. It needs float64.

    Args:
        never: False, as an argument of the compiled program, so that XLA cannot know it.
        as_computed: whether to cover the rounding of float32 steps too. That of narrower ones always is.
    """
    cell = between(lower, upper)
    point = cell._replace(generators=jnp.diag(cell.radius), radius=jnp.zeros_like(lower))
    run = _Run({0: point, **dict(zip(program.given, given, strict=True))}, len(lower), never, as_computed)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for step in program.steps:
            run.values.update(zip(step.outputs, run.results(step), strict=True))
        return Bounds(run.enclosure(program.result).with_symbols(run.symbols), run.influence)


class _Run:
    """Its values are arrays where they do not depend on the point, and else enclosures or chains."""

    def __init__(self, values: dict[int, Any], width: int, never: Any, as_computed: bool) -> None:
        self.values, self.symbols, self.influence = values, width, jnp.zeros(width)
        self._as_computed, self._never = as_computed, never
        self._joined: dict[int, Enclosure] = {}
        self._whole: set[int] = set()  # The values that are truths or integers.
        self._chains: dict[int, Chain] = {}

    def results(self, step: Step) -> Sequence[Any]:
        operands = [self.values[slot] for slot in step.inputs]
        if not any(map(_varies, operands)):
            return step.listed(step.apply(*operands))
        if reason := _obstacle(step, operands, step.inputs[0] in self._whole):
            raise UnboundedOperation(f"The function uses {reason}, which cannot be bounded. jo.sweep can scan it.")
        if not jnp.issubdtype(step.dtype, jnp.floating):
            self._whole.update(step.outputs)
        unit = self._unit(step)
        if step.name in _UNCHANGED:
            return operands if unit == _UNITS * EPSILON else [settled(self.enclosure(step.inputs[0]), unit)]
        if step.name in RULES or step.name == "integer_pow":
            return [self._elementwise(step, operands, unit)]
        data, apply = self._data_of(step)
        if step.name in _COPIES:
            return _copied(lambda *arrays: step.listed(apply(*arrays)), data)
        if step.name in _SUMS:
            return [summed(apply, data, unit)]
        if step.name in _PRODUCTS:
            product = partial(apply, precision=(lax.Precision.HIGHEST,) * 2, preferred_element_type=None)
            result = contracted(product, data[0], data[1], _terms(step, data[1].centre.shape), unit)
            return [self._after_curve(result, data) if all(map(_varies, operands)) else result]
        if step.name in _RUNNING:
            return [self._after_curve(_running(_RUNNING[step.name], data[0], unit, **dict(step.params)), data)]
        return [self._after_curve(_folded(_FOLDS[step.name], data[0], dict(step.params)["axes"], unit), data)]

    def enclosure(self, slot: int) -> Enclosure:
        value = self.values[slot]
        if not isinstance(value, Chain):
            return value if _varies(value) else exactly(value)
        if value.whole is not None:
            return value.whole
        if slot not in self._joined:
            self._joined[slot] = self._after_curve(self._stored(value.joined()), [value.base])
        return self._joined[slot]

    def _stored(self, value: Enclosure) -> Enclosure:
        """The same value, after a loop that never runs.

        XLA would otherwise copy all earlier steps into each field's computation, and take minutes to compile them.
        It removes every plainer barrier first.
        """
        return lax.while_loop(lambda now: now[0], lambda now: (~now[0], negated(now[1])), (self._never, value))[1]

    def _unit(self, step: Step) -> float:
        if not jnp.issubdtype(step.dtype, jnp.floating) or not (self._as_computed or step.dtype.itemsize < 4):
            return _UNITS * EPSILON
        return _UNITS * float(jnp.finfo(step.dtype).eps)

    def _data_of(self, step: Step) -> tuple[list[Enclosure], Callable[..., Any]]:
        """The operands that are not positions, and the step as a function of such arrays in float64."""
        indices = range(len(step.inputs))[_INDICES.get(step.name, slice(0))]
        params = {name: value for name, value in step.params if not name.startswith("update_")}
        # A scatter's own rule for its updates is typed for the function's precision.
        scatter: Any = {"scatter": lax.scatter, "scatter-add": lax.scatter_add}.get(step.name)
        apply = step.apply if scatter is None else partial(scatter, **params)

        def of_data(*arrays: Array, **changes: Any) -> Any:
            rest = iter(arrays)
            return apply(
                *(self.values[s] if at in indices else next(rest) for at, s in enumerate(step.inputs)), **changes
            )

        return [self.enclosure(slot) for at, slot in enumerate(step.inputs) if at not in indices], of_data

    def _elementwise(self, step: Step, operands: Sequence[Any], unit: float) -> Enclosure | Chain:
        rule, slots = RULES.get(step.name, power), step.inputs
        if step.name == "integer_pow":
            rule = partial(power, exponent=dict(step.params)["y"])
        elif step.name == "pow" and not _varies(operands[1]):
            rule, slots = partial(power, exponent=jnp.asarray(operands[1], float)), slots[:1]
        chains = {slot: self._chain(slot) for slot in slots if _varies(self.values[slot])}
        shape = jnp.broadcast_shapes(*map(_shape, operands))
        varying, first = list(map(_varies, operands)), next(iter(chains.values()))
        is_scaling = {"mul": not all(varying), "div": not varying[-1], "select_n": not varying[0]}.get(step.name)
        curved = not (step.name in _LINEAR or is_scaling)

        def applied(found: dict[int, Enclosure], shape: tuple[int, ...]) -> Enclosure:
            shaped = {slot: value.moved(partial(jnp.broadcast_to, shape=shape)) for slot, value in found.items()}
            return self._stored(rule(*(shaped[slot] for slot in slots), unit=unit))

        if all(chain.base is first.base for chain in chains.values()) and first.base.centre.shape == shape:
            found = {slot: chains[slot].pieces if slot in chains else self.enclosure(slot) for slot in slots}
            is_linear = not curved and all(chain.whole is not None for chain in chains.values())
            whole = applied({slot: self.enclosure(slot) for slot in slots}, shape) if is_linear else None
            return first._replace(pieces=applied(found, first.pieces.centre.shape), whole=whole)
        found = {slot: self.enclosure(slot) for slot in slots}
        result = applied(found, shape)
        return self._after_curve(result, [found[slot] for slot in chains]) if curved else result

    def _chain(self, slot: int) -> Chain:
        value = self.values[slot]
        if isinstance(value, Chain):
            return value
        if id(value) not in self._chains:
            self._chains[id(value)] = Chain.on(value)
        return self._chains[id(value)]

    def _after_curve(self, result: Enclosure, operands: Sequence[Enclosure]) -> Enclosure:
        """Note which coordinates caused a step's error, and give that error symbols, so that it too can cancel."""
        width, size = len(self.influence), result.centre.size
        for operand in operands:
            shares = abs(operand.with_symbols(self.symbols).generators[:width]) / operand.spread
            self.influence += jnp.nan_to_num(shares).reshape(width, -1).sum(1) / max(operand.centre.size, 1)
        if (self.symbols + size) * size > _MOST_GENERATORS:
            return result
        radius, finite = result.radius, jnp.isfinite(result.radius)
        fresh = jnp.diag(jnp.where(finite, radius, 0).ravel()).reshape(size, *radius.shape)
        generators = jnp.concatenate([result.with_symbols(self.symbols).generators, fresh])
        self.symbols += size
        return result._replace(generators=generators, radius=jnp.where(finite, 0, radius))


def _varies(value: Any) -> bool:
    return isinstance(value, Enclosure | Chain)


def _shape(value: Any) -> tuple[int, ...]:
    value = value.base if isinstance(value, Chain) else value
    return jnp.shape(value.centre if isinstance(value, Enclosure) else value)


def _obstacle(step: Step, operands: Sequence[Any], from_whole: bool) -> str:
    """What keeps a step from being bounded, or nothing. `from_whole` says that its first operand is no float."""
    if step.name not in {
        *RULES,
        "integer_pow",
        *_UNCHANGED,
        *_SUMS,
        *_PRODUCTS,
        *_FOLDS,
        *_RUNNING,
        *_COPIES,
    }:
        return f"the operation {step.name!r}"
    if any(map(_varies, operands[_INDICES.get(step.name, slice(0))])):
        return f"{step.name!r} at a position that depends on the point"
    if step.name == "scatter" and dict(step.params)["update_jaxpr"] is not None:
        return "'scatter' with a function to apply"
    if step.name == "select_n" and len(operands) != 3:
        return "'select_n' among more than two values"
    if jnp.issubdtype(step.dtype, jnp.floating):
        return ""
    if step.dtype == bool:
        is_known = step.name not in {*_UNCHANGED, *_SUMS, *_PRODUCTS}
    else:  # These act on integers as on any numbers, if there is room.
        is_known = step.name in _ON_WHOLE_NUMBERS | _COPIES and step.dtype in (np.int32, np.int64)
        is_known &= from_whole or step.name not in _UNCHANGED
    return "" if is_known else f"{step.name!r} to give {step.dtype} values"


def _copied(apply: Callable[..., Sequence[Array]], data: Sequence[Enclosure]) -> list[Enclosure]:
    lower, upper, centre, generators, radius = zip(*aligned(*data), strict=True)
    fills = apply(*map(jnp.zeros_like, centre))  # What a gather gives outside its array has no error.

    def of_errors(*errors: Array) -> list[Array]:
        return [copied - fill for copied, fill in zip(apply(*errors), fills, strict=True)]

    fields = apply(*lower), apply(*upper), apply(*centre), jax.vmap(of_errors)(*generators), of_errors(*radius)
    return [Enclosure(*parts) for parts in zip(*fields, strict=True)]


def _terms(step: Step, shape: tuple[int, ...]) -> int:
    """At least as many as are summed in each entry of a product whose second operand has this shape."""
    if step.name != "dot_general":
        return math.prod(shape)
    (_, contracting), _ = dict(step.params)["dimension_numbers"]
    return math.prod(shape[axis] for axis in contracting)


def _running(of_two: Rule, value: Enclosure, unit: float, *, axis: int, reverse: bool) -> Enclosure:
    """By comparing each entry with the one 1, 2, 4, ... places before it, or else with the first."""
    places = np.arange(count := value.centre.shape[axis])
    for distance in 2 ** np.arange((count - 1).bit_length()):
        earlier = places + (distance if reverse else -distance)
        others = value.moved(partial(jnp.take, indices=earlier.clip(0, count - 1), axis=axis))
        value = of_two(value, others, unit=unit)
    return value


def _folded(of_two: Rule, value: Enclosure, axes: Sequence[int], unit: float) -> Enclosure:
    """By combining the first half with the second, again and again."""
    kept = [size for axis, size in enumerate(value.centre.shape) if axis not in axes]
    value = value.moved(lambda array: jnp.moveaxis(array, axes, range(len(axes))).reshape(-1, *kept))
    left_over = []
    while half := len(value.centre) // 2:
        left_over += [value.moved(itemgetter(-1))] * (len(value.centre) % 2)
        value = of_two(value.moved(itemgetter(slice(half))), value.moved(itemgetter(slice(half, 2 * half))), unit=unit)
    return reduce(partial(of_two, unit=unit), left_over, value.moved(itemgetter(0)))
