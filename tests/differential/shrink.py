"""Makes a failing kernel smaller, for as long as it keeps failing."""

import ast
import dataclasses


def shrink(case, still_fails):
    """Repeat a sweep over the statements and one over the expressions, until neither helps."""
    case, before = dataclasses.replace(case, body=ast.unparse(ast.parse(case.body))), None
    while case != before:
        before = case
        for edits in (_statement_edits, _expression_edits):
            case = _sweep(case, edits, still_fails)
        if case.programs > 1 and still_fails(fewer := dataclasses.replace(case, programs=1)):
            case = fewer
    names = {node.id for node in ast.walk(ast.parse(case.body)) if isinstance(node, ast.Name)}
    trimmed = dataclasses.replace(case, arguments={k: v for k, v in case.arguments.items() if k in names})
    return trimmed if still_fails(trimmed) else case


def _sweep(case, edits, still_fails):
    position = 0
    while True:
        tree = ast.parse(case.body)
        if position >= len(options := list(edits(tree))):
            return case
        owner, field, replacement = options[position]
        setattr(owner, field, replacement)
        smaller = dataclasses.replace(case, body=ast.unparse(tree))
        if still_fails(smaller):
            case = smaller
        else:
            position += 1


def _statement_edits(tree):
    """Drop a statement, or keep only its body. Later ones go first, since they use the earlier."""
    for node in ast.walk(tree):
        for field in ("body", "orelse"):
            body = getattr(node, field, [])
            for k in reversed(range(len(body))):
                for kept in (
                    [],
                    *filter(None, (getattr(body[k], name, None) for name in ("body", "orelse"))),
                ):
                    if (shorter := [*body[:k], *kept, *body[k + 1 :]]) or field == "orelse":
                        yield node, field, shorter


def _expression_edits(tree):
    """Replace an expression by one of its operands, or drop a call's optional argument."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and len(node.args) > {"tl.load": 1, "tl.store": 2}.get(
            ast.unparse(node.func), 9
        ):
            yield node, "args", node.args[:-1]
        for field, child in ast.iter_fields(node):
            if isinstance(child, list):
                for k, item in enumerate(child):
                    yield from ((node, field, [*child[:k], part, *child[k + 1 :]]) for part in _parts(item))
            elif not isinstance(node, ast.Expr):
                yield from ((node, field, part) for part in _parts(child))


def _parts(node):
    match node:
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            parts = [left, right]
        case ast.UnaryOp(_, operand) | ast.Call(ast.Attribute(operand, "to")):
            parts = [operand]
        case ast.Call(_, args):
            parts = args
        case _:
            parts = []
    return [part for part in parts if not isinstance(part, ast.Constant | ast.Tuple | ast.Attribute)]
