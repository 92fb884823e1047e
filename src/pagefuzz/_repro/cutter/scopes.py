"""Which names of its module a top-level statement binds and uses."""

import ast
from collections.abc import Container, Iterable, Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Reference = ast.Name | ast.Attribute
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def bound_names(nodes: Iterable[ast.AST], ignored: Container[ast.AST] = ()) -> set[str]:
    """The names that these nodes bind in the scope that they stand in."""
    names = set()
    for node in nodes:
        if node in ignored or isinstance(node, ast.Lambda | ast.comprehension):
            continue
        if isinstance(node, Definition):
            names.add(node.name)
            continue
        if isinstance(node, _Comprehension):
            names |= {n.target.id for n in ast.walk(node) if isinstance(n, ast.NamedExpr)}
            continue
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
            names.add(node.name)
        names |= bound_names(ast.iter_child_nodes(node), ignored)
    return names


def arguments_of(function: Function | ast.Lambda) -> list[ast.arg]:
    given = function.args
    starred = filter(None, (given.vararg, given.kwarg))
    return [*given.posonlyargs, *given.args, *given.kwonlyargs, *starred]


def dotted(node: ast.AST) -> list[Reference]:
    """For `a.b.c`, the nodes of `a`, `a.b` and `a.b.c`. Empty for any other expression."""
    if isinstance(node, ast.Attribute):
        return [*head, node] if (head := dotted(node.value)) else []
    return [node] if isinstance(node, ast.Name) else []


def references(
    node: ast.AST,
    ignored: Container[ast.AST] = (),
    enclosing: frozenset[str] = frozenset(),
    of_class: frozenset[str] = frozenset(),
) -> Iterator[list[Reference]]:
    """Each use of a module-level name, with the attributes that follow it."""

    def within(
        children: Iterable[ast.AST | None], names: frozenset[str], members: frozenset[str]
    ) -> Iterator[list[Reference]]:
        for child in filter(None, children):
            yield from references(child, ignored, names, members)

    if node in ignored:
        return
    if chain := dotted(node):
        if getattr(chain[0], "id", None) not in enclosing | of_class:
            yield chain
    elif isinstance(node, Function | ast.Lambda):
        body = [node.body] if isinstance(node, ast.Lambda) else node.body
        heading = [child for child in ast.iter_child_nodes(node) if child not in body]
        yield from within(heading, enclosing, of_class)
        local = bound_names(body, ignored) | {argument.arg for argument in arguments_of(node)}
        shared = {n for each in ast.walk(node) if isinstance(each, ast.Global) for n in each.names}
        yield from within(body, (enclosing | local) - shared, frozenset())
    elif isinstance(node, ast.ClassDef):
        yield from within([*node.decorator_list, *node.bases, *node.keywords], enclosing, of_class)
        members: frozenset[str] = frozenset()
        for statement in node.body:
            # In `TILE = TILE`, the value is the module's and the target is the class's.
            targets = {n for n in ast.walk(statement) if _is_target(n)}
            for chain in references(statement, ignored, enclosing, members):
                if isinstance(statement, Definition) or chain[0] not in targets:
                    yield chain
            members |= bound_names([statement], ignored)
    elif isinstance(node, _Comprehension):
        first = node.generators[0]
        yield from within([first.iter], enclosing, of_class)
        local = bound_names(each.target for each in node.generators)
        rest = [*first.ifs, *(child for child in ast.iter_child_nodes(node) if child is not first)]
        yield from within(rest, enclosing | local, frozenset())
    else:
        yield from within(ast.iter_child_nodes(node), enclosing, of_class)


def attributes_in(code: str) -> set[str]:
    """Whatever the code may use as the name of an attribute."""
    fields = {ast.Attribute: "attr", ast.keyword: "arg", ast.Constant: "value"}
    nodes = (node for node in ast.walk(ast.parse(code)) if type(node) in fields)
    return {str(getattr(node, fields[type(node)])) for node in nodes}


def _is_target(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
