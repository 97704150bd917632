"""Folds the module tree into a given number of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from gradsan.render.health.layers import Layer, numbers_words

# A layer, and what is left of its path below a branch.
_Member = tuple[Layer, tuple[str, ...]]


@dataclass(frozen=True)
class _Repeats:
    """Numbered modules that are alike."""

    members: dict[str, list[_Member]]
    siblings: list[str]
    # What comes before the number.
    prefix: str = ""


@dataclass(eq=False)
class Branch:
    label: str
    members: list[_Member]
    repeats: _Repeats | None = None
    children: list["Branch"] = field(default_factory=list)

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer, _ in self.members]

    @property
    def is_frozen(self) -> bool:
        return all(layer.state == "frozen" for layer in self.layers)


def rows_of(layers: Sequence[Layer], most: int) -> list[tuple[int, Branch]]:
    """Each row with its depth. The way to an outlier opens first, and spare rows split runs of numbered layers."""
    root = Branch("", [(layer, layer.path) for layer in layers])
    root.children = _at_most(_children(root), most)
    room = most - len(root.children)
    branches, pending = list(root.children), list(root.children)
    while pending:
        branch = next((each for each in pending if any(layer.oddity for layer in each.layers)), pending[0])
        pending.remove(branch)
        children = [] if branch.is_frozen else _children(branch)
        children = _at_most(children, room) if len(branches) == 1 else children
        if len(children) <= room:
            branch.children, room = children, room - len(children)
            branches += children
            pending += children
    runs = [branch for branch in branches if branch.repeats and not branch.children and not branch.is_frozen]
    splits = {}
    for at, branch in enumerate(sorted(runs, key=lambda branch: len(branch.members))):
        splits[branch] = _split(branch, 1 + room // (len(runs) - at))
        room -= len(splits[branch]) - 1

    def walk(parent: Branch, depth: int) -> Iterator[tuple[int, Branch]]:
        for branch in parent.children:
            yield from ((depth, part) for part in splits.get(branch, [branch]))
            yield from walk(branch, depth + 1)

    return list(walk(root, 0))


def _children(branch: Branch) -> list[Branch]:
    """Empty for a layer. Numbered blocks that are alike become one child, and so do frozen ones."""
    if not any(rest for _, rest in branch.members):
        return []
    named: dict[str, list[_Member]] = {}
    for layer, rest in branch.members:
        name = rest[0] if rest else ", ".join(each.name.rpartition(".")[2] for each in layer.parameters)
        named.setdefault(name, []).append((layer, rest[1:]))
    alike: dict[object, list[str]] = {}
    for name, members in named.items():
        build = frozenset((rest, layer.state, layer.oddity) for layer, rest in members)
        alike.setdefault(build if name.isdecimal() else name, []).append(name)
    children = []
    for names in alike.values():
        child = Branch(numbers_words(names, list(named)), [member for name in names for member in named[name]])
        child.repeats = _Repeats({name: named[name] for name in names}, list(named)) if names[1:] else None
        children.append(_shortened(child))
    frozen = [child for child in children if child.is_frozen]
    return [child for child in children if child not in frozen] + [_together(frozen)] if frozen[1:] else children


def _shortened(branch: Branch) -> Branch:
    """A module with one child shares its row."""
    children = [] if branch.is_frozen and len(branch.members) > 1 else _children(branch)
    if len(children) != 1:
        return branch
    [child] = children
    repeats = child.repeats and replace(child.repeats, prefix=f"{branch.label}.{child.repeats.prefix}")
    return Branch(f"{branch.label}.{child.label}", child.members, repeats)


def _together(branches: list[Branch]) -> Branch:
    label = ", ".join(branch.label for branch in branches)
    return Branch(label, [(layer, ()) for branch in branches for layer in branch.layers])


def _at_most(branches: list[Branch], most: int) -> list[Branch]:
    return branches if len(branches) <= most or most < 2 else [*branches[: most - 1], _together(branches[most - 1 :])]


def _split(branch: Branch, most: int) -> list[Branch]:
    assert branch.repeats is not None
    if most < 2:
        return [branch]
    prefix, numbered, siblings = branch.repeats.prefix, branch.repeats.members, branch.repeats.siblings
    names, count = list(numbered), min(most, len(numbered))
    parts = (names[at * len(names) // count : (at + 1) * len(names) // count] for at in range(count))
    return [
        Branch(prefix + numbers_words(part, siblings), [m for name in part for m in numbered[name]]) for part in parts
    ]
