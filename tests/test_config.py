"""`[tool.gradsan]`."""

import pytest

from gradsan.common.errors import InputError
from gradsan.config import Config, load_config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_nearest_table_is_found_from_below(tmp_path, encoding, newline):
    (tmp_path / "pyproject.toml").write_text('[tool.gradsan]\nsteps = 4\nfail-on = "error"\n', encoding, None, newline)
    below = tmp_path / "package" / "scripts"
    below.mkdir(parents=True)
    (below / "pyproject.toml").write_text("broken, but not ours")
    (below.parent / "pyproject.toml").write_text('[project]\ndependencies = ["gradsan"]')
    assert load_config(below) == Config(steps=4, fail_on="error")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('fail_on = "error"', "did you mean 'fail-on'?"),
        ("verbose = true", "the settings are select, ignore"),
        ('fail-on = "always"', "must be one of 'error', 'warning', 'never'"),
        ('select = "ddp-mismatch"', "must be a list of strings"),
        ('ignore = ["nonsense"]', "unknown rule 'nonsense'"),
        ("steps = true", "must be a whole number"),
        ("steps = 0", "must be 1 or more"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_bad_setting_is_named_with_its_file(tmp_path, line, words):
    (tmp_path / "pyproject.toml").write_text(f"[tool.gradsan]\n{line}\n")
    with pytest.raises(InputError, match=r"pyproject\.toml: ") as caught:
        load_config(tmp_path)
    assert words in str(caught.value)


def test_utf16_is_refused_rather_than_passed_over(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.gradsan]\nsteps = 4\n", "utf-16")
    with pytest.raises(InputError, match="save the file as UTF-8"):
        load_config(tmp_path)
