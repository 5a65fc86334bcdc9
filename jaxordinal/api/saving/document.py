"""A fit as plain data, and back. Every key here is part of the file format, whatever the classes become.

Estimates are kept in the user's units, so that nothing depends on how they were found.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
import pandas as pd

from jaxordinal.api.likelihood import default_estimates, profile_intervals
from jaxordinal.api.options import checked_options
from jaxordinal.api.record import Record, Schema
from jaxordinal.api.regions import Withheld
from jaxordinal.api.saving.checks import finite, require, shaped
from jaxordinal.api.saving.covariances import described_covariance, read_covariance
from jaxordinal.api.saving.json_values import is_plain
from jaxordinal.api.saving.transform_states import described_states, read_states
from jaxordinal.errors import DataError, check_count, listing
from jaxordinal.fitting.aliasing import Dependence
from jaxordinal.frames.absorbed import Absorbed
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.design_matrix import encode
from jaxordinal.frames.domains.extents import read_extents
from jaxordinal.frames.formula.encoding import Environment
from jaxordinal.frames.formula.syntax import parse
from jaxordinal.frames.formula.transforms import check_factor_size
from jaxordinal.frames.formula.variables import Context, Usage, Variable
from jaxordinal.frames.formula.vetting import needed_objects
from jaxordinal.frames.groups import GroupFactor, by_group, encode_effects
from jaxordinal.frames.options import Options
from jaxordinal.frames.plan import Plan, Terms, trends_of
from jaxordinal.frames.ranges import KINDS, Censoring
from jaxordinal.frames.response import Response
from jaxordinal.frames.survey import Survey
from jaxordinal.frames.tables.selection import Tally
from jaxordinal.inference.optimum import Optimum, RandomEffects
from jaxordinal.model.model import THRESHOLDS, trend_of
from jaxordinal.model.penalties import ElasticNet, Firth, Ridge
from jaxordinal.model.scaling import Basis, Parameters, Scaling
from jaxordinal.sources.sampling import ErrorKind

_OPTIONS = (
    *("formula", "levels", "family", "link", "nonparallel", "scale", "absorb", "thresholds", "weights", "offset"),
    *("quadrature", "cluster", "robust", "covariance", "subset", "missing", "max_steps", "progress"),
)
_PENALTY_NAMES = {Ridge: "ridge", ElasticNet: "elastic_net", Firth: "firth"}
_USUAL_LEVEL = 0.95
_ROUNDING = 1e-6
_DEPENDENCE = ("dropped", "recipes", "constants", "spreads")
_ABSORBED = ("levels", "limits", "components")
_TALLY = ("used", "empty", "zero_weight", "incomplete", "outside", "infinite")
_SURVEY = ("weights", "strata", "psu", "fpc", "replicates", "multiplier")
_CENSORING = ("counts", "bounds", "declared", "loose", "structures", "merged")
_EVIDENCE = {"loglik": float, "n_params": int, "passes": int, "decrement": float, "nodes": int}
_EVIDENCE |= {"probes": int, "loglik_error": float}


def described(record: Record) -> dict[str, Any]:
    schema, optimum, blueprint = record.schema, record.optimum, record.schema.blueprint
    options, domain = {name: _listed(getattr(schema.options, name)) for name in _OPTIONS}, schema.options.valid_on
    if isinstance(domain, Mapping):
        domain = {name: _distinct(_listed(extent)) for name, extent in domain.items()}
    censoring, penalty = blueprint.response.censoring, schema.options.penalty
    environments, context = [encoding.environment for encoding in blueprint.encodings], blueprint.shared.context
    states = {text: state for environment in environments for text, state in environment.states.items()}
    categories = {code: levels for environment in environments for code, levels in environment.categories.items()}
    return {
        "options": options,
        "penalty": {"kind": _PENALTY_NAMES[type(penalty)], **vars(penalty)},
        "profiled": _profiled(record),
        "survey": schema.options.survey and {name: getattr(schema.options.survey, name) for name in _SURVEY},
        "valid_on": domain if isinstance(domain, dict | None) else "table",
        "rows": {name: getattr(record.tally, name) for name in _TALLY},
        "response": {"levels": blueprint.response.levels, "counts": blueprint.response.counts},
        "censoring": censoring and {name: getattr(censoring, name) for name in _CENSORING},
        "variables": {name: _describe_variable(variable) for name, variable in blueprint.variables.items()},
        "dot": blueprint.dot,
        "constants": {name: value for name, value in context.items() if is_plain(value)},
        "functions": [name for name, value in context.items() if not is_plain(value)],
        "transforms": described_states(states),
        "categories": {code: pd.Index(levels) for code, levels in categories.items()},
        "groups": [
            {"members": factor.members, "keys": factor.keys, "covariance": matrix}
            | {"modes": effects.modes, "mode_covariances": effects.covariances, "singular": effects.singular}
            for factor, matrix, effects in zip(
                blueprint.factors, optimum.parameters.random, optimum.effects, strict=True
            )
        ],
        "absorbed": blueprint.absorbed and {name: getattr(blueprint.absorbed, name) for name in _ABSORBED},
        "absorbed_effects": optimum.absorbed,
        "columns": blueprint.complete.column_names,
        "aliased": blueprint.dependence and {name: getattr(blueprint.dependence, name) for name in _DEPENDENCE},
        "scale_means": optimum.scale_means,
        "probe": blueprint.probe(),
        "estimates": dict(zip(("thresholds", "varying", "shared", "scale"), optimum.parameters, strict=False)),
        "covariance": described_covariance(optimum.model_covariance),
        "errors": {"kind": optimum.errors, "clusters": optimum.clusters, "weighted": optimum.weighted},
        "robust_covariance": described_covariance(optimum.covariance) if record.robust else None,
        "active": sorted(optimum.active),
        "float32_widening": optimum.float32_widening,
        **{name: getattr(optimum, name) for name in _EVIDENCE},
    }


def needed_functions(record: Record) -> dict[str, Any]:
    """What `rebuilt` must be given for this fit."""
    schema, context = record.schema, record.schema.blueprint.shared.context
    terms = Terms.of(schema.options, schema.blueprint.dot)
    names = needed_objects(terms.all, schema.blueprint.variables, context)
    return {name: attrgetter(name)(SimpleNamespace(**context)) for name in names}


def rebuilt(saved: dict[str, Any], functions: Mapping[str, Any]) -> Record:
    domain = Withheld() if saved["valid_on"] == "table" else saved["valid_on"]
    stated = {name: saved["options"][name] for name in _OPTIONS}
    survey = saved["survey"] and Survey(**{name: saved["survey"][name] for name in _SURVEY})
    kind = {name: kind for kind, name in _PENALTY_NAMES.items()}[saved["penalty"]["kind"]]
    penalty = kind(**{name: value for name, value in saved["penalty"].items() if name != "kind"})
    options = checked_options(Options(**stated, penalty=penalty, survey=survey, valid_on=domain))
    schema = Schema(options, _blueprint(saved, options, functions))
    tally = {name: saved["rows"][name] for name in _TALLY}
    for name, count in tally.items():
        check_count(name, count)
    # Only a summary or a refit would read the exempt terms, the domain and the scores, which is too late to refuse.
    _ = schema.shrinkage
    if isinstance(domain, Mapping):
        read_extents(schema.blueprint, domain)
    for scores in trends_of(options).values():
        trend_of(scores, len(schema.cutpoints))
    return Record(schema, _optimum(saved, schema), Tally(**tally), profiled=_read_profiled(saved["profiled"], schema))


def _read_profiled(saved: list[Any], schema: Schema) -> dict[tuple[str, float | None], Any]:
    """The comparisons let a NaN pass, which stands for a result that does not exist."""
    known, profiled = {*schema.parameter_names, *schema.deviation_positions}, {}
    for name, level, value in saved:
        if level is None:
            is_sound = not (value < 0 or value > 1)
        else:
            lower, upper = shaped(value, 2)
            is_sound = 0 < level < 1 and not lower > upper
        require(schema.by_firth and name in known and is_sound, "the profile intervals")
        profiled[name, level] = float(value) if level is None else value
    return profiled


def _profiled(record: Record) -> list[Any]:
    """Firth's intervals and tests need the rows, so a file holds those of a summary, and any others that are known."""
    if record.schema.by_firth and record.data is not None:
        default_estimates(record, _USUAL_LEVEL)
        profile_intervals(record, None, _USUAL_LEVEL)
    return [
        [name, level, np.array(value) if level else float(value)] for (name, level), value in record.profiled.items()
    ]


def _listed(value: Any) -> Any:
    """Arrays, ranges and sets of levels, as lists."""
    return list(value) if pd.api.types.is_list_like(value) and not isinstance(value, tuple | dict) else value


def _distinct(extent: Any) -> Any:
    """A list of levels may be a whole column of the table."""
    return sorted(set(extent), key=str) if isinstance(extent, list) and len(extent) > 2 else extent


def _describe_variable(variable: Variable) -> dict[str, Any]:
    if variable.levels is None:
        return {"range": variable.bounds, "mean": variable.example, "two_valued": variable.two_valued}
    categorical = isinstance(variable.dtype, pd.CategoricalDtype)
    return {"levels": variable.levels, "categorical": categorical, "ordered": categorical and variable.dtype.ordered}


def _variable(name: str, saved: dict[str, Any]) -> Variable:
    if "levels" in saved:
        return Variable.of_levels(name, _levels(saved["levels"]), saved["categorical"], saved["ordered"])
    lower, upper, mean = map(float, (*saved["range"], saved["mean"]))
    require(-np.inf < lower <= mean <= upper < np.inf, f"the range of {name!r}")
    return Variable(name, None, (lower, upper), mean, two_valued=saved["two_valued"] and True)


def _blueprint(saved: dict[str, Any], options: Options, functions: Mapping[str, Any]) -> Blueprint:
    variables = {name: _variable(name, variable) for name, variable in saved["variables"].items()}
    terms = Terms.of(options, saved["dot"])
    context = _context(terms, variables, saved["constants"], saved["functions"], functions)  # This vets the terms.
    states = read_states(saved["transforms"], terms.all, context)
    for code, known in saved["categories"].items():
        if not code.startswith("hashed("):  # That may have more levels, since it takes no contrasts.
            check_factor_size(code, len(known))  # A contrast's matrix has the square of this size.
    environment = Environment(context, states, {code: list(known) for code, known in saved["categories"].items()})
    levels = _levels(saved["response"]["levels"])
    parsed, counts = parse(options.formula), finite(saved["response"]["counts"], "the response's counts", len(levels))
    require((saved["censoring"] is None) == (not parsed.ends), "the response's ranges")
    censoring = _censoring(saved["censoring"], len(levels)) if parsed.ends else None
    response = Response(parsed.response, levels, counts, censoring)
    require(response.seen.sum() > 1 and (response.counts >= 0).all(), "the response's counts")

    nothing = {name: variable.decode(variable.spread(np.zeros(0))) for name, variable in variables.items()}
    plan = Plan(options, tuple(saved["dot"]), terms, Usage())
    factors, random = [], by_group(terms.random)
    for group in saved["groups"]:
        members, keys = {name: _levels(labels) for name, labels in group["members"].items()}, group["keys"]
        sizes = np.array([len(labels) for labels in members.values()])
        are_codes = keys.dtype.kind == "i" and keys.shape[1:] == sizes.shape and ((keys >= 0) & (keys < sizes)).all()
        require(are_codes and len(np.unique(keys, axis=0)) == len(keys), "the groups")
        factors.append(
            GroupFactor(members, keys, encode_effects(random.pop(frozenset(members)), nothing, 0, environment))
        )
    blueprint = replace(encode(plan, response, variables, nothing, 0, environment)[0], factors=tuple(factors))
    require((saved["absorbed"] is None) == (not options.absorb), "the absorbed factors")
    blueprint = replace(blueprint, absorbed=_absorbed(saved["absorbed"], options) if options.absorb else None)

    # A transform whose state the file lacks has just learned one from no rows at all.
    learned = any(encoding.environment.states.keys() - states.keys() for encoding in blueprint.encodings)
    require(not random and not learned and blueprint.column_names == saved["columns"], "the formula's columns")
    probed = replace(blueprint, probed=shaped(saved["probe"], len(saved["probe"])))
    probed.check_unchanged()
    blueprint = probed if context else blueprint
    return (
        blueprint if saved["aliased"] is None else blueprint.without_aliased(_dependence(saved["aliased"], blueprint))
    )


def _absorbed(saved: dict[str, Any], options: Options) -> Absorbed:
    levels = {name: _levels(saved["levels"][name]) for name in options.absorb}
    sizes = list(map(len, levels.values()))
    limits = [shaped(limit, size) for limit, size in zip(saved["limits"], sizes, strict=True)]
    components = [(first, second) for first, second in saved["components"]]
    shapes = [(*first.shape, *second.shape) for first, second in components]
    require(shapes == list(combinations(sizes, 2)), "the absorbed factors")
    require(all(labels.dtype.kind == "i" for pair in components for labels in pair), "the absorbed factors")
    # A limit is added to its level's effect, so it is 0 wherever that is finite.
    require(all(set(limit[np.isfinite(limit)]) == {0} for limit in limits), "the absorbed factors")
    return Absorbed(levels, limits, components)


def _censoring(saved: dict[str, Any], n_levels: int) -> Censoring:
    bounds = None if saved["bounds"] is None else shaped(saved["bounds"], n_levels, 2)
    check_count("merged", saved["merged"])
    require(set(saved["structures"]) <= set(THRESHOLDS), "the response's ranges")
    return Censoring(
        finite(saved["counts"], "the response's ranges", len(KINDS)),
        bounds,
        bool(saved["declared"]),
        bool(saved["loose"]),
        tuple(saved["structures"]),
        saved["merged"],
    )


def _dependence(saved: dict[str, Any], blueprint: Blueprint) -> Dependence:
    dropped, size = saved["dropped"], sum(len(encoding.column_names) for encoding in blueprint.fixed)
    require(dropped.shape == (size,) and dropped.dtype == bool and dropped.any(), "the aliased columns")
    count = int(dropped.sum())
    recipes = finite(saved["recipes"], "the aliased columns", size - count, count)
    constants, spreads = (finite(saved[name], "the aliased columns", count) for name in ("constants", "spreads"))
    return Dependence(dropped, recipes, constants, spreads)


def _context(
    terms: Terms,
    variables: Mapping[str, Variable],
    constants: dict[str, Any],
    callers: list[str],
    given: Mapping[str, Any],
) -> Context:
    """A name such as pd.cut gets a stand-in for `pd` that holds nothing else."""
    # An attribute of a constant must be passed too, and no name may fall through to Python's builtins.
    require(all(name.isidentifier() for name in (*constants, *callers)), "the caller's names")
    names = [name for name in needed_objects(terms.all, variables, {*constants, *callers}) if name not in constants]
    if lacking := [name for name in names if name not in given]:
        example = ", ".join(f"{name!r}: {name}" for name in lacking)
        raise DataError(
            f"Its formula uses {listing(lacking)}. If you trust it with that, pass functions={{{example}}}."
        )
    holder = SimpleNamespace()
    for name in sorted(names, key=len):
        *owners, last = name.split(".")
        owner = holder
        for part in owners:
            owner = vars(owner).setdefault(part, SimpleNamespace())
            require(isinstance(owner, SimpleNamespace), f"the uses of {part}")
        setattr(owner, last, given[name])
    return Context(constants | vars(holder))


def _optimum(saved: dict[str, Any], schema: Schema) -> Optimum:
    blueprint, estimates, cuts = schema.blueprint, saved["estimates"], len(schema.cutpoints)
    q, p, r = (len(encoding.column_names) for encoding in blueprint.fixed)
    shapes = {"thresholds": (cuts,), "varying": (q, cuts), "shared": (p,), "scale": (r,)}
    random, effects = [], []
    for factor, group in zip(blueprint.factors, saved["groups"], strict=True):
        count, d = len(factor.keys), len(factor.effects)
        modes = finite(group["modes"], "the groups' modes", count, d)
        covariances = shaped(group["mode_covariances"], count, d, d)
        random.append(_random_covariance(group["covariance"], d))
        effects.append(RandomEffects(modes, covariances, bool(group["singular"])))
    parameters = Parameters._make([*(shaped(estimates[name], *shape) for name, shape in shapes.items()), tuple(random)])
    require(np.isfinite(parameters.flat()).all(), "the estimates")
    active = frozenset((int(region), int(pair)) for region, pair in saved["active"])
    require(all(region in (0, 1) and 0 <= pair < cuts - 1 for region, pair in active), "the active constraints")
    widening = saved["float32_widening"]
    require(widening is None or 0 <= widening < np.inf, "the widening for float32")

    for name in ("n_params", "passes", "probes", "nodes"):
        check_count(name, saved[name], int(name == "nodes"))
    require(np.isfinite(saved["loglik"]), "the log-likelihood")

    errors, robust, unused = saved["errors"], saved["robust_covariance"], Basis((), ())
    covariance, absorbed = read_covariance(saved["covariance"], schema), blueprint.absorbed
    require(errors["kind"] in get_args(ErrorKind) and (robust is None) == (errors["kind"] == "model"), "the errors")
    options = schema.options
    is_robust = (options.robust or options.cluster or options.survey) and not schema.shrinkage.selects
    require(robust is not None or not is_robust, "the errors")
    require(robust is None or 1 <= errors["clusters"] < np.inf, "the number of clusters")
    return Optimum(
        parameters=parameters,
        covariance=covariance if robust is None else read_covariance(robust, schema),
        model_covariance=covariance,
        errors=errors["kind"],
        clusters=None if robust is None else float(errors["clusters"]),
        weighted=bool(errors["weighted"]),
        scaling=Scaling(unused, unused),  # Only tools that have the rows use these two.
        internal=np.zeros(0),
        scale_means=finite(saved["scale_means"], "the scale terms' means", r),
        effects=tuple(effects),
        active=active,
        float32_widening=widening,
        absorbed=absorbed and finite(saved["absorbed_effects"], "the absorbed effects", sum(map(len, absorbed.limits))),
        **{name: kind(saved[name]) for name, kind in _EVIDENCE.items()},
    )


def _random_covariance(matrix: np.ndarray, size: int) -> np.ndarray:
    """It may be singular, and so indefinite by a rounding error."""
    largest = abs(finite(matrix, "the random effects' covariance", size, size)).max()
    is_symmetric = abs(matrix - matrix.T).max() <= _ROUNDING * largest
    require(is_symmetric and np.linalg.eigvalsh(matrix)[0] >= -_ROUNDING * largest, "the random effects' covariance")
    return matrix


def _levels(levels: Any) -> pd.Index:
    require(isinstance(levels, pd.Index) and len(levels) and levels.is_unique and not levels.hasnans, "some levels")
    return levels
