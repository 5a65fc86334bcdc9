"""The Python inside a formula, as syntax trees in which a quoted column is a plain name."""

import ast
import re
from copy import deepcopy
from functools import lru_cache
from keyword import iskeyword

# A string is matched too, so that a backtick inside one is left alone.
_STRING_OR_QUOTED_NAME = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`([^`]*)`""")


@lru_cache(maxsize=4096)
def parse_code(code: str) -> ast.expr:
    """The tree is shared among all callers, so none may change it."""
    quoted = _STRING_OR_QUOTED_NAME.sub(lambda found: found[0] if found[1] is None else f"Q({found[1]!r})", code)
    return _Unquote().visit(ast.parse(quoted.strip(), mode="eval").body)


def code_text(node: ast.expr) -> str:
    """One spelling for all the ways to write the same code.

    >>> code_text(parse_code("bs( Q('dose (mg)'),df = 4 )"))
    'bs(`dose (mg)`, df=4)'
    """
    copied = deepcopy(node)
    for part in ast.walk(copied):
        if isinstance(part, ast.Name) and not is_plain_name(part.id):
            part.id = f"Q({part.id!r})" if "`" in part.id else f"`{part.id}`"
    return ast.unparse(copied)


def is_plain_name(name: str) -> bool:
    """Whether a name needs no backticks."""
    return name.isascii() and name.isidentifier() and not iskeyword(name)


def names_in(node: ast.AST) -> list[str]:
    return list(dict.fromkeys(part.id for part in ast.walk(node) if isinstance(part, ast.Name)))


def calls_in(node: ast.AST) -> list[ast.Call]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Call)]


def functions_in(node: ast.AST) -> set[str]:
    """The names that are called."""
    return {call.func.id for call in calls_in(node) if isinstance(call.func, ast.Name)}


def dotted_name(node: ast.AST) -> str:
    """A name such as np.log, or nothing for any other kind of expression."""
    if isinstance(node, ast.Attribute) and (owner := dotted_name(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


class _Unquote(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))], []):
                return ast.Name(name, ast.Load())
        return self.generic_visit(node)
