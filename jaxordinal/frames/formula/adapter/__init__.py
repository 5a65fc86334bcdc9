"""The only importer of formulaic.

formulaic codes factors, multiplies them into columns, and supplies the transforms.
The Python inside a term is run here, so that the code that runs is the tree that was vetted, and
so that a transform's state has jaxordinal's own form. `Term` and `Factor` pass through as values.

These are the internals of formulaic that jaxordinal relies on. tests/test_adapter.py has a test
named after each, so that a release of formulaic that changes one fails there first.

In `terms`:

- term_values: a `Term` has `factors` and `degree`, and equals one with the same factors in any order.
- factor_values: a `Factor` has its text as `expr`, and its `eval_method` marks a bare column.

In `built_in`:

- transform_names: `TRANSFORMS` holds everything that a formula may name without defining it.
- transform_signatures: `inspect.signature` gives a transform's arguments, with the column first.
- standardization_state: center, scale and standardize keep "ddof", "center" and "scale".
- recurrence_state: poly keeps "alpha" and "norms2", each keyed by degree, unless it is raw.
- b_spline_state: bs keeps its bounds and the padded "knots", which it does not sort.
- cubic_spline_state: cr, cs and cc keep their bounds, "knots", "constraints" and "cyclic".
- state_by_column: a transform that is given a dict of columns keeps a state under each key.
- factor_metadata: the values that hashed gives carry their coding as `__formulaic_metadata__`.

In `evaluation`:

- stateful_protocol: a function marked `__is_stateful_transform__` takes `_state`, `_metadata`,
  `_spec` and `_context`. It fills an empty `_state`, and follows a full one.

In `encoder`:

- evaluate_hook: the materializer runs a term's code only in `_evaluate`, among the names of `layered_context`.
- evaluate_factor_hook: `_evaluate_factor` wraps a factor's values, and later steps read them from `factor_cache`.
- encode_hook: `_encode_evaled_factor` names a factor's columns, and keeps its "contrasts" in the encoder's state.
- product_order: in a term's columns the first factor varies fastest, and their names are joined by colons.
- combine_hook: whatever `_combine_columns` returns is what the model matrix wraps.
- columns_hook: `_get_columns_for_term` is given each factor's columns before it multiplies them.
- error_causes: an error in a term's code is the `__cause__` of a `FormulaicError`.
- encoder_state: `ModelSpec.encoder_state` maps a factor to its kind and its "categories", and can be set.
- structure: `ModelSpec.structure` names each term's columns, and `subset` keeps their coding.
- dummy_names: a factor's dummies are named as in "arm[T.b]", and the constant is "Intercept".
"""

from jaxordinal.frames.formula.adapter.built_in import (
    BUILT_IN_NAMES,
    is_built_in,
    learned_state,
    spline_columns,
)
from jaxordinal.frames.formula.adapter.encoder import INTERCEPT_NAME, Encoder, Units, dummy_name
from jaxordinal.frames.formula.adapter.evaluation import (
    UnlearnedCall,
    Values,
    evaluate,
    first_unlearned,
    stateful_functions,
)
from jaxordinal.frames.formula.adapter.terms import (
    Factor,
    Term,
    column_factor,
    expression,
    factors_of,
    is_column,
    names_used,
    new_factor,
)

__all__ = [
    "BUILT_IN_NAMES",
    "INTERCEPT_NAME",
    "Encoder",
    "Factor",
    "Term",
    "Units",
    "UnlearnedCall",
    "Values",
    "column_factor",
    "dummy_name",
    "evaluate",
    "expression",
    "factors_of",
    "first_unlearned",
    "is_built_in",
    "is_column",
    "learned_state",
    "names_used",
    "new_factor",
    "spline_columns",
    "stateful_functions",
]
