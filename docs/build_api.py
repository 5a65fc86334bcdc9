"""Write `api.md` from the docstrings. A test fails when the page is out of date."""

import ast
import inspect
import textwrap
from pathlib import Path

import jaxordinal as jo
from jaxordinal import nnx, numpyro
from jaxordinal.sklearn import OrdinalRegression, OrdinalRegressionCV

SECTIONS = {
    "Fitting tables": "fit load Fit Survey simulate",
    "Penalties": "Firth Ridge ElasticNet path Path",
    "Validity of a fit": "check_validity ValidityReport",
    "Inference": "proportional_odds_test term_tests contrast_test compare bootstrap Bootstrap",
    "Reporting": "means marginal_effects delta pool table",
    "Diagnostics": "calibration residuals goodness_of_fit scores",
    "Arrays": "cumulative_logits category_probs log_prob log_likelihood sample",
    "Certificates and sweeps": "certify Certificate Proof Box Points Polytope sweep Sweep Grid",
    "Pipelines": "estimate Estimate Status FittedModel DesignRows marginal_log_likelihood deal_groups GroupBatch Head",
    "Errors": "OrdinalError DataError SeparationError CrossingError ConvergenceError OrdinalWarning",
}


def signature(node):
    """The arguments and their defaults, without annotations."""
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    node.args.args = [argument for argument in node.args.args if argument.arg not in ("self", "cls")]
    return f"({ast.unparse(node.args)})"


def markdown(docstring):
    """Google-style sections become lists, and doctests become blocks."""
    for paragraph in (docstring or "").split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:", "Raises:", "Returns:"):
            items = textwrap.dedent(body).replace("\n    ", " ").splitlines()
            if title == "Returns:":
                yield f"{title} {' '.join(items)}"
            else:
                yield f"{title}\n\n" + "\n".join("- `{}`: {}".format(*item.split(": ", 1)) for item in items)
        elif paragraph:
            yield f"```pycon\n{paragraph}\n```" if paragraph.startswith(">>>") else paragraph


def described(name, node, level=3):
    members = [own for own in node.body if isinstance(own, ast.FunctionDef)] if isinstance(node, ast.ClassDef) else []
    is_property = any("property" in ast.unparse(own) for own in node.decorator_list)
    called = [node] if isinstance(node, ast.FunctionDef) and not is_property else []
    called += [own for own in members if own.name == "__init__" and name != "Fit"]
    yield f"{'#' * level} `{name}`"
    yield from (
        "```text\n" + textwrap.fill(name + signature(own), 116, subsequent_indent="    ") + "\n```" for own in called
    )
    yield from markdown(ast.get_docstring(node))
    for own in members:
        if not own.name.startswith("_") and ast.get_docstring(own):
            yield from described(f"{name}.{own.name}", own, level + 1)


def page():
    sections = {title: {name: getattr(jo, name) for name in names.split()} for title, names in SECTIONS.items()}
    assert {name for own in sections.values() for name in own} == set(jo.__all__) - {"datasets", "plot"}
    sections["Plots"] = {f"plot.{name}": getattr(jo.plot, name) for name in jo.plot.__all__}
    sections["Data sets"] = {f"datasets.{name}": getattr(jo.datasets, name) for name in ("wine", "housing")}
    sections["scikit-learn"] = {f"sklearn.{kind.__name__}": kind for kind in (OrdinalRegression, OrdinalRegressionCV)}
    sections["Flax and NumPyro"] = {"nnx.Head": nnx.Head}
    sections["Flax and NumPyro"] |= {f"numpyro.{name}": getattr(numpyro, name) for name in numpyro.__all__}
    parts = ["# API reference", "`python docs/build_api.py` writes this page from the docstrings."]
    for title, members in sections.items():
        parts.append(f"## {title}")
        for name, member in members.items():
            parts += described(name, ast.parse(inspect.getsource(member)).body[0])
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
