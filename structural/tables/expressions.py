"""Arithmetic inside a formula, such as `log(price)`: parsed, never executed.

An expression is a nested tuple, `(operation, *operands)`. It can only name columns and apply the operations
listed here, so a formula from a file cannot run code, and the same expression evaluates in NumPy and in JAX.
"""

import ast
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from structural.errors import DataError

Expression = tuple[Any, ...]

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_ARITY = {"log": 1, "log1p": 1, "log10": 1, "exp": 1, "sqrt": 1, "abs": 1, "minimum": 2, "maximum": 2}
_SPECIAL = {"I": 1, "C": 1, "center": 1, "scale": 1}
_ARITHMETIC = frozenset(_OPERATORS.values()) | frozenset(_ARITY)


def parse_expression(source: str) -> Expression:
    quoted = re.findall(r"`([^`]*)`", source)
    counter = iter(range(len(quoted)))
    python = re.sub(r"`[^`]*`", lambda _: f"__quoted{next(counter)}", source)
    refusal = DataError(
        f"{source!r} is not allowed in a formula. A term may use columns, numbers, + - * / **, comparisons, and "
        f"the functions {', '.join([*_ARITY, *_SPECIAL])}. Compute anything else as a column first."
    )

    def name(node: ast.expr) -> str:
        match node:
            case ast.Name(id=text):
                return quoted[int(found[1])] if (found := re.fullmatch(r"__quoted(\d+)", text)) else text
            case ast.Attribute(value=owner, attr=attribute):
                return f"{name(owner)}.{attribute}"
        raise refusal

    def convert(node: ast.expr) -> Expression:
        match node:
            case ast.Name() | ast.Attribute():
                return ("column", name(node))
            case ast.Constant(value=int() | float() as value):
                return ("number", float(value))
            case ast.Compare(left=left, ops=[ast.Eq()], comparators=[ast.Constant(value=str() as level)]):
                return ("is", ("column", name(left)), level)
            case ast.UnaryOp(op=operator, operand=operand) if type(operator) in _OPERATORS:
                return (_OPERATORS[type(operator)], convert(operand))
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                return (_OPERATORS[type(operator)], convert(left), convert(right))
            case ast.Compare(left=left, ops=[comparison], comparators=[right]) if type(comparison) in _OPERATORS:
                return (_OPERATORS[type(comparison)], convert(left), convert(right))
            case ast.Call(func=function, args=operands, keywords=[]):
                called = name(function).removeprefix("np.")
                if (_ARITY | _SPECIAL).get(called) == len(operands):
                    return convert(operands[0]) if called == "I" else (called, *map(convert, operands))
        raise refusal

    try:
        return convert(ast.parse(python, mode="eval").body)
    except (SyntaxError, RecursionError, OverflowError, IndexError):
        raise refusal from None


def evaluate(expression: Expression, features: Mapping[str, Any], backend: ModuleType) -> Any:
    """The value of a bound expression, with `backend` as `numpy` or `jax.numpy`."""
    operation, *operands = expression
    if operation == "column":
        return backend.asarray(features[operands[0]], dtype=float)
    if operation == "number":
        return operands[0]
    if operation not in _ARITHMETIC:
        raise DataError(f"{operation!r} is not allowed in a formula.")
    values = [evaluate(operand, features, backend) for operand in operands]
    return backend.asarray(getattr(backend, operation)(*values), dtype=float)


def columns_of(expression: Expression) -> frozenset[str]:
    if expression[0] == "column":
        return frozenset(expression[1:])
    return frozenset().union(*(columns_of(part) for part in expression[1:] if isinstance(part, tuple)))


def degree_in(expression: Expression, column: str) -> float:
    """0 if the expression does not involve `column`, 1 if it is linear in it, and more otherwise."""
    operation, *operands = expression
    if column not in columns_of(expression):
        return 0
    if operation == "column":
        return 1
    degrees = [degree_in(operand, column) for operand in operands]
    if operation in ("add", "subtract", "negative", "positive") or (operation == "divide" and degrees[1] == 0):
        return max(degrees)
    return sum(degrees) if operation == "multiply" else float("inf")
