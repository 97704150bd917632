"""What docs/architecture.md says about the source is true. import-linter checks the layers."""

import ast
import dataclasses
import importlib
import re
import shutil
from pathlib import Path

import pytest

from gradsan.history import evidence
from gradsan.rules.catalog import RULES

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "gradsan"
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


TREES = {module_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def nodes_in(*packages, but=()):
    for name, tree in TREES.items():
        inner = name.removeprefix("gradsan.")
        if inner.startswith(packages) and not inner.startswith(but):
            yield from ((inner, node) for node in ast.walk(tree))


def imports_of(name):
    statements = [node for node in ast.walk(TREES[name]) if isinstance(node, ast.ImportFrom)]
    names = {each for node in statements for a in node.names for each in (node.module, f"{node.module}.{a.name}")}
    return names & TREES.keys()


def test_the_worked_example_adds_a_rule(project):
    section = PAGE.partition("## Adding a rule")[2]
    path, code = re.search(r"(?s)`src/gradsan/(\S+\.py)`.*?```python\n(.*?)```", section).groups()
    kept, added = re.search(r"```diff\n (.*\n)\+(.*\n)", section).groups()
    copy = shutil.copytree(PACKAGE, project.folder / "site-packages" / "gradsan")
    (copy / path).write_text(code)
    catalog = copy / "rules" / "catalog.py"
    catalog.write_text(catalog.read_text().replace(kept, kept + added))
    project.env["PYTHONPATH"] = str(copy.parent)
    page = project.gradsan("explain", "zero-rate").stdout
    for example, rules in zip(re.findall(r"(?s)```python\n(.*?)```", page), (["zero-rate"], []), strict=True):
        project.write("train.py", f"import torch\nfrom torch import nn\n{example}")
        done = project.run("train.py")
        assert [finding["rule"] for finding in project.report["findings"]] == rules, done.stderr


def test_each_file_that_the_page_names_exists():
    names = set(re.findall(r"`([\w/]+(?:/|\.py))`", PAGE.partition("## Adding a rule")[0]))
    paths = [f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}" for path in (PACKAGE, *PACKAGE.rglob("*"))]
    assert len(names) > 20
    assert [name for name in names if not any(path.endswith(f"/{name}") for path in paths)] == []


def files_behind(roots):
    found = list(roots)
    for name in found:
        found += sorted(imports_of(name) - set(found))
    return set(found)


def own_files(rule):
    module = next(name for name in TREES if name.startswith("gradsan.rules.") and name.endswith(rule.replace("-", "_")))
    return {module, *(f"gradsan.probe.sensors.{sensor}" for sensor in RULES[rule].sensors)}


@pytest.mark.parametrize("rule", [name for name, rule in RULES.items() if rule.detector])
def test_no_rule_has_more_than_five_files_to_itself(rule):
    others = {name for other in RULES if other != rule for name in own_files(other)}
    shared = files_behind({*others, "gradsan.api", "gradsan.ask.check", "gradsan.ask.why"})
    assert len(files_behind(own_files(rule)) - shared) <= 5


def test_each_sensor_serves_a_rule_the_health_or_the_trace_and_asks_only_for_tools():
    sensors = {"health", "trace", *(name for rule in RULES.values() for name in rule.sensors)}
    assert sensors == {path.stem for path in (PACKAGE / "probe" / "sensors").glob("[!_]*.py")}
    for name in sensors:
        names = vars(importlib.import_module(f"gradsan.probe.sensors.{name}"))
        assert names.keys().isdisjoint({"Probe", "Part", "Sensors", "Listener"})


def test_the_sensors_records_are_frozen():
    records = [kind for kind in vars(evidence).values() if getattr(kind, "__module__", "") == evidence.__name__]
    assert len(records) > 10
    assert all(dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen for kind in records)


def test_only_the_read_package_brings_values_to_the_host():
    reading = {"item", "tolist", "cpu", "numpy", "equal", "allclose", "isfinite", "isnan", "synchronize"}
    nodes = nodes_in("probe", "rules", "session", "launch", but=("probe.read",))
    assert [(name, node.attr) for name, node in nodes if getattr(node, "attr", None) in reading] == []


def test_private_names_of_pytorch_are_in_one_module():
    def is_private(node):
        if isinstance(node, ast.Attribute):
            is_ours = isinstance(node.value, ast.Name) and node.value.id in {"self", "sys", "os"}
            return re.fullmatch(r"_[a-zA-Z]\w*", node.attr) and not is_ours
        if isinstance(node, ast.Import | ast.ImportFrom):
            return re.search(r"torch\S*(\.| import .*\b)_", ast.unparse(node))
        return isinstance(node, ast.Constant) and re.fullmatch(r"torch\S*\._\S*|_[a-z]+(_[a-z]*)*", str(node.value))

    nodes = nodes_in("probe", "rules", "session", "launch.rerun", "torchfacts", but=("probe.private",))
    found = {ast.unparse(node) for _, node in nodes if is_private(node)}
    # The ends of `mse_loss` and `zeros_like`.
    assert found == {"'_loss'", "'_like'"}
