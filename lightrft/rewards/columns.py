"""Find the columns that a user's reward needs from its source code, because calling it could have side effects."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any


def columns_read(function: Callable[..., Any], mapping: str) -> tuple[str, ...]:
    """List the columns that the source reads as `mapping["name"]` outside any condition."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return ()
    name = getattr(function, "__name__", None)
    if not isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef) or definition.name != name:
        return ()
    nodes = list(ast.walk(definition))
    if any(isinstance(node, ast.Name) and node.id == mapping and isinstance(node.ctx, ast.Store) for node in nodes):
        return ()
    branches = (ast.Try, ast.With, ast.Match, ast.If, ast.IfExp)
    guarded = {
        inner
        for node in nodes
        if isinstance(node, branches)
        for child in ast.iter_child_nodes(node)
        if child is not getattr(node, "test", None)
        for inner in ast.walk(child)
    }
    reads = {
        node.slice: node.slice.value
        for node in nodes
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and node not in guarded
        if isinstance(node.value, ast.Name) and node.value.id == mapping
        if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str)
    }
    # A name that also stands elsewhere, as in `if "name" not in row`, may well be optional.
    elsewhere = {node.value for node in nodes if isinstance(node, ast.Constant) and node not in reads}
    return tuple(sorted(set(reads.values()) - elsewhere))
