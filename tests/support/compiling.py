"""Rewrites a labelled program so that its models are compiled, with each line where it was."""

import ast
import shutil
from pathlib import Path

import torch


def compiled(thing, backend, in_place):
    """In place, a model keeps its type, so that the program can still index it."""
    if not isinstance(thing, torch.nn.Module) or isinstance(thing, torch.jit.ScriptModule):
        return thing
    if not list(thing.parameters()) or hasattr(thing, "_orig_mod"):
        return thing
    if not in_place:
        return torch.compile(thing, backend=backend)
    # `Module.compile` leaves out PyTorch's own modules, such as Sequential.
    thing._compiled_call_impl = torch.compile(
        torch._dynamo.external_utils.wrap_inline(thing._call_impl), backend=backend
    )
    return thing


def _assignments(node):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Assign):
            yield child
        elif not isinstance(child, ast.ClassDef | ast.For | ast.While):
            yield from _assignments(child)


def compiled_copy(path, folder, backend="aot_eager", *, in_place=True):
    shutil.copytree(path.parent, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    Path(folder).chmod(0o755)
    lines = path.read_bytes().split(b"\n")
    for statement in _assignments(ast.parse(path.read_bytes())):
        values = getattr(statement.value, "elts", [statement.value])
        targets = getattr(statement.targets[0], "elts", statement.targets)
        names = [t.id for t, v in zip(targets, values) if isinstance(t, ast.Name) and isinstance(v, ast.Call)]  # noqa: B905
        added = "".join(f"; {x} = __import__('compiling').compiled({x}, {backend!r}, {in_place})" for x in names)
        line, end = lines[statement.end_lineno - 1], statement.end_col_offset
        lines[statement.end_lineno - 1] = line[:end] + added.encode() + line[end:]
    copy = Path(folder, path.name)
    copy.write_bytes(b"\n".join(lines))
    return copy
