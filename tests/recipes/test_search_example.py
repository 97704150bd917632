"""examples/search.py, run as a user would."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from gradsan.recipes.search import Genotype

pytestmark = pytest.mark.slow
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "search.py")


@pytest.fixture(autouse=True)
def needs_the_examples_extra():
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")


@pytest.fixture
def example(monkeypatch, tmp_path):
    def run(*args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *args])
        runpy.run_path(EXAMPLE, run_name="__main__")

    return run


@pytest.mark.parametrize("method", ["gdas", "darts1", "darts2"])
def test_clean_under_gradsan(method, tmp_path):
    options = ["--quick", "--method", method, "--random-cells", "1", "--genotype", "cell.json", "--out", "cell.png"]
    command = [sys.executable, "-m", "gradsan", "run", "--json", "report.json", EXAMPLE, *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["processes"]
    assert report["findings"] == report["problems"] == []
    assert "search epoch 2/2" in result.stdout
    assert re.search(r"^found .*%.*\nrandom 1 .*%", result.stdout, re.MULTILINE)
    assert (tmp_path / "cell.png").read_bytes().startswith(b"\x89PNG")
    Genotype.from_json((tmp_path / "cell.json").read_text())


def test_the_cell_found_on_digits_retrains_to_97_percent():
    script = SimpleNamespace(**runpy.run_path(EXAMPLE))
    found = Genotype.from_json((Path(__file__).parent / "data" / "search-digits.json").read_text())
    accuracy, _ = script.retrain(found, script.DIGITS_RETRAINING, *script.digits(), "cpu", seed=0)
    assert accuracy >= 0.97


def test_cifar10_without_torchvision(example, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(SystemExit, match="pip install torchvision"):
        example("--data", "cifar10")


def test_cifar10_with_a_stand_in_for_torchvision(example, monkeypatch, tmp_path):
    torch.manual_seed(0)
    torchvision = MagicMock()
    torchvision.datasets.CIFAR10.return_value = [(torch.randn(3, 32, 32), index % 10) for index in range(256)]
    monkeypatch.setitem(sys.modules, "torchvision", torchvision)
    example("--data", "cifar10", "--quick", "--epochs", "1", "--random-cells", "0")
    assert (tmp_path / "search.png").is_file()
