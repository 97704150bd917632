"""Edits inside a custom autograd Function, which keep forward and backward in step."""

import ast

import libcst as cst

from gradsan.repair.edits import breaks, layout, names
from gradsan.repair.edits import expressions as ex
from gradsan.repair.edits.request import Request
from gradsan.repair.tree import Span, Splice, Tree, expect, require
from gradsan.source.syntax import called_name


def ctx_attribute(request: Request) -> list[Splice]:
    tree, call, index = request.tree, request.call, request.number("index")
    require(_saves(tree, call) == [call] and index < len(ex.positional(call)), "not the one save_for_backward")
    backward = _method(tree, call, "backward")
    unpacking, targets = _unpacking(tree, backward, len(call.args))
    value, name = call.args[index].value, targets.pop(index)
    attribute = value.value if isinstance(value, cst.Name) and not ex.is_constant(value) else name
    context = tree.code(expect(call.func, cst.Attribute).value)
    require(not names.mentions(tree, tree.enclosing(call, ast.ClassDef), f"{context}.{attribute}"), "the name is taken")
    code = tree.code(value)
    store = f"{context}.{attribute} = " + (f"({code})" if "\n" in code else code)
    load = f"{name} = {_context(backward)}.{attribute}"
    if not targets:
        return [tree.replace(call, store), tree.replace(unpacking, load)]
    return [
        *ex.drop_arguments(tree, call, [call.args[index]]),
        layout.insert(tree, call, store, after=True),
        _without_target(tree, unpacking, index, targets),
        layout.insert(tree, unpacking, load, after=True),
    ]


def save_for_backward(request: Request) -> list[Splice]:
    tree = request.tree
    store = expect(tree.statement(request.node), cst.Assign)
    target, backward = expect(store.targets[0].target, cst.Attribute), _method(tree, store, "backward")
    name, forward, line = target.attr.value, tree.scope(store), layout.whole(tree, store)
    require(len(store.targets) == 1 and len(names.mentions(tree, forward, tree.code(target))) == 1, "used again")
    require(tree.file.parents[line] is forward, "the assignment is conditional")
    uses = names.mentions(tree, backward, f"{_context(backward)}.{name}")
    require(uses and not any(names.is_target(tree, use) for use in uses), "backward does not just read it")
    loads = [each for each in tree.inside(backward, ast.Assign) if tree.code(each) == f"{name} = {tree.code(uses[0])}"]
    require(loads or name not in names.used(tree, backward), "the name is taken")
    splices = [tree.replace(use, name) for use in uses if tree.enclosing(use, ast.stmt) not in loads]
    saves = _saves(tree, store)
    if not saves:
        splices.append(tree.replace(store, f"{tree.code(target.value)}.save_for_backward({tree.code(store.value)})"))
        unpack = f"{_pattern([name])} = {_context(backward)}.saved_tensors"
        if loads:
            require(len(loads) == 1 and loads[0].value is uses[0], "read before it is loaded")
            return [*splices, tree.replace(loads[0], unpack)]
        return [_at_top(tree, backward, unpack), *splices]
    require(len(saves) == 1, "several calls of save_for_backward")
    block = layout.siblings(tree, line)
    require(layout.whole(tree, saves[0]) in block, "saving is conditional")
    low, high = sorted([block.index(line), block.index(layout.whole(tree, saves[0]))])
    for between in block[low:high]:
        require(names.bound(tree, between).isdisjoint(names.used(tree, store.value)), "the value differs at the save")
    unpacking, targets = _unpacking(tree, backward, len(ex.positional(saves[0])))
    require(tree.start(unpacking) < tree.start(uses[0]), "read before the unpacking")
    return [
        layout.remove(tree, line),
        *ex.add_argument(tree, saves[0], tree.code(store.value)),
        _with_target(tree, unpacking, [*targets, name]),
        *(layout.remove(tree, layout.whole(tree, load)) for load in loads),
        *splices,
    ]


def return_none(request: Request) -> list[Splice]:
    tree, count, values = request.tree, request.number("count"), _returned(request)
    if count >= len(values):
        return [tree.after(values[-1], ", None" * (count - len(values)))]
    require(count and all(ex.is_name(value, "None") for value in values[count:]), "a gradient would be dropped")
    return [breaks.drop_entries(tree, values[0], _spans(tree, values), count, len(values) - 1)]


def reshape_gradient(request: Request) -> list[Splice]:
    tree, like, how, values = request.tree, request.option("like"), request.option("how"), _returned(request)
    require(how in ("reshape", "sum_to_size") and request.number("index") < len(values), "no such gradient")
    value = values[request.number("index")]
    forward, backward = _method(tree, value, "forward"), _method(tree, value, "backward")
    require(like in [parameter.arg for parameter in forward.args.args], "not a parameter of forward")
    saves = _saves(tree, value)
    saved = [tree.code(argument.value) for argument in saves[0].args] if len(saves) == 1 else []
    if like in saved and _bindings(tree, forward, like) == 1 and _unpackings(tree, backward):
        unpacking, targets = _unpacking(tree, backward, len(saved))
        name = targets[saved.index(like)]
        always = not set(layout.siblings(tree, tree.enclosing(unpacking, ast.stmt))).isdisjoint(tree.outwards(value))
        if always and _bindings(tree, backward, name) == 1:
            return ex.append(tree, value, f".{how}({name}.shape)")
    require(not _methods(tree, value, "setup_context"), "forward has no ctx")
    store = f"{_context(forward)}.{like}_shape = {like}.shape"
    is_stored = store in map(tree.code, tree.inside(forward, ast.Assign))
    stores = [] if is_stored else [_at_top(tree, forward, store)]
    return stores + ex.append(tree, value, f".{how}({_context(backward)}.{like}_shape)")


def _at_top(tree: Tree, method: ast.FunctionDef, line: str) -> Splice:
    """A new first statement, below the docstring."""
    return layout.insert(tree, next(each for each in method.body if not names.is_docstring(each)), line)


def _methods(tree: Tree, node: cst.CSTNode, name: str) -> list[ast.FunctionDef]:
    owner = tree.enclosing(node, ast.ClassDef)
    return [each for each in tree.inside(owner, ast.FunctionDef) if each.name == name]


def _method(tree: Tree, node: cst.CSTNode, name: str) -> ast.FunctionDef:
    methods = _methods(tree, node, name)
    require(len(methods) == 1 and methods[0].args.args, f"the class has no single {name}")
    return methods[0]


def _context(method: ast.FunctionDef) -> str:
    return method.args.args[0].arg


def _bindings(tree: Tree, method: ast.FunctionDef, name: str) -> int:
    return sum(names.is_target(tree, mention) for mention in names.mentions(tree, method, name))


def _saves(tree: Tree, node: cst.CSTNode) -> list[cst.Call]:
    calls = tree.inside(tree.enclosing(node, ast.ClassDef), ast.Call)
    return [expect(tree.concrete(call), cst.Call) for call in calls if called_name(call) == "save_for_backward"]


def _unpackings(tree: Tree, backward: ast.FunctionDef) -> list[cst.Assign]:
    """The assignment that unpacks `ctx.saved_tensors`, if backward reads them in no other way."""
    reads = names.mentions(tree, backward, f"{_context(backward)}.saved_tensors")
    parent = tree.parent(tree.concrete(reads[0])) if len(reads) == 1 else None
    return [parent] if isinstance(parent, cst.Assign) and isinstance(parent.targets[0].target, cst.Tuple) else []


def _unpacking(tree: Tree, backward: ast.FunctionDef, count: int) -> tuple[cst.Assign, list[str]]:
    found = _unpackings(tree, backward)
    require(found, "saved_tensors is not simply unpacked")
    elements = expect(found[0].targets[0].target, cst.Tuple).elements
    require(len(elements) == count, "forward and backward disagree on what is saved")
    return found[0], [expect(expect(element, cst.Element).value, cst.Name).value for element in elements]


def _without_target(tree: Tree, unpacking: cst.Assign, index: int, left: list[str]) -> Splice:
    pattern = expect(unpacking.targets[0].target, cst.Tuple)
    if len(left) == 1:
        return tree.replace(pattern, _pattern(left))
    return breaks.drop_entries(tree, pattern, _spans(tree, ex.items(pattern)), index, index)


def _with_target(tree: Tree, unpacking: cst.Assign, targets: list[str]) -> Splice:
    pattern = expect(unpacking.targets[0].target, cst.Tuple)
    if "\n" in tree.code(pattern):
        return tree.after(pattern.elements[-1].value, f", {targets[-1]}")
    return tree.replace(pattern, _pattern(targets))


def _spans(tree: Tree, values: list[cst.BaseExpression]) -> list[Span]:
    return [Span(tree.start(value), tree.end(value)) for value in values]


def _pattern(targets: list[str]) -> str:
    return f"({targets[0]},)" if len(targets) == 1 else ", ".join(targets)


def _returned(request: Request) -> list[cst.BaseExpression]:
    value = expect(expect(request.tree.statement(request.node), cst.Return).value, cst.BaseExpression)
    if isinstance(value, cst.Tuple):
        require(value.elements, "nothing is returned")
        return [expect(element, cst.Element).value for element in value.elements]
    parts = [value.left, value.right] if isinstance(value, cst.BinaryOperation) else [value]
    is_sequence = any(isinstance(part, cst.Tuple) or ex.called(part) in ("tuple", "grad") for part in parts)
    require(not is_sequence, "the values cannot be counted")
    return [value]


def times_incoming(request: Request) -> list[Splice]:
    """Multiply each gradient that backward returns by its one incoming gradient."""
    tree = request.tree
    parameters = _method(tree, request.node, "backward").args.args
    require(len(parameters) == 2, "several incoming gradients")
    incoming, values = parameters[1].arg, [each for each in _returned(request) if not ex.is_constant(each)]
    require(not any(names.mentions(tree, value, incoming) for value in values), "it is used already")
    return [splice for value in values for splice in ex.append(tree, value, f" * {incoming}")]
