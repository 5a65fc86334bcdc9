"""The Python inside a formula, as syntax trees in which a quoted column is a plain name."""

import ast
import re
import unicodedata
from copy import deepcopy
from functools import lru_cache
from keyword import iskeyword

MOST_NESTING = 200  # Each level takes about four frames of Python's stack, of which there are a thousand.
_QUOTED = "__quoted__"
# A string is matched too, so that a backtick inside one is left alone.
STRING_OR_QUOTED_NAME = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`([^`]*)`""")


@lru_cache(maxsize=4096)
def parse_code(code: str) -> ast.expr:
    """The tree is shared among all callers, so none may change it."""
    quoted = STRING_OR_QUOTED_NAME.sub(lambda found: found[0] if found[1] is None else f"Q({found[1]!r})", code)
    return _Unquote("Q", "{}").visit(ast.parse(quoted.strip(), mode="eval").body)


@lru_cache(maxsize=4096)
def tidy_code(code: str) -> str:
    """The code as Python would write it, which names its columns. Unlike `code_text`, it leaves a Q() as it is.

    >>> tidy_code("bs( `dose (mg)`+`x`,df = 4 )")
    'bs(`dose (mg)` + x, df=4)'

    Raises:
        SyntaxError: it is not one expression of Python, or is nested too deeply to be run.
    """

    def marked(found: re.Match[str]) -> str:
        if (name := found[1]) is None:
            return found[0]
        # Saved fits hold a name that Python respells, such as one with a micro sign, in that spelling.
        is_respelled = name.isidentifier() and not unicodedata.is_normalized("NFKC", name)
        return f" {name} " if is_plain_name(name) or is_respelled else f" {_QUOTED}({name!r}) "

    try:
        tree = ast.parse(STRING_OR_QUOTED_NAME.sub(marked, code).strip(), mode="eval").body
    except (RecursionError, MemoryError):
        tree = None
    except ValueError as error:
        raise SyntaxError(str(error)) from error
    if tree is None or _depth(tree) > MOST_NESTING:
        raise SyntaxError(f"it has over {MOST_NESTING} operations within one another. Make it a column beforehand")
    text = ast.unparse(_Unquote(_QUOTED, "`{}`").visit(tree))
    parse_code(text)
    return text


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


def _depth(node: ast.AST) -> int:
    """A list of arguments counts as a level, as it does for `deepcopy`."""
    depth, level = 0, list[object]([node])
    while level:
        parts = (part if isinstance(part, list) else vars(part).values() for part in level)
        depth, level = depth + 1, [child for part in parts for child in part if isinstance(child, ast.AST | list)]
    return depth


class _Unquote(ast.NodeTransformer):
    """Turns each function("name") into that name, in a template."""

    def __init__(self, function: str, template: str) -> None:
        self._function, self._template = function, template

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name(self._function), [ast.Constant(str(name))], []):
                return ast.Name(self._template.format(name), ast.Load())
        return self.generic_visit(node)
