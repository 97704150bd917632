"""gradsan works once installed, far from its checkout."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
TRAINING = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch, index):
            h = self.layer(batch).tanh()
            h += batch
            return h.square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4))
"""


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_names_a_planted_fault_in_a_lightning_script(project, origin):
    def must(*command):
        done = project.execute(*command)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    copy = project.folder / "copy"
    shutil.copytree(CHECKOUT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    if origin == "wheel":
        must(sys.executable, "-m", "build", "--outdir", "dist", copy)
        [requirement] = (project.folder / "dist").glob("*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for args in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "copy"]):
            must(*git, *args)
        requirement = f"git+{copy.as_uri()}"

    # The new environment borrows torch and Lightning. A folder named in a .pth file has its own
    # .pth files ignored, so the editable gradsan stays out of reach.
    venv.create(project.folder / "env", symlinks=True)
    python = project.folder / "env" / "bin" / "python"
    must(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    packages = Path(must(python, "-c", "import site; print(site.getsitepackages()[0])"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(copy)
    assert must(python, "-c", "import gradsan; print(gradsan.__file__)").startswith(str(packages))

    project.write("train.py", TRAINING)
    done = project.execute(python.with_name("gradsan"), "run", "--json", "report.json", "train.py")
    found = [(row["rule"], Path(row["cause"]["file"]).name, row["cause"]["line"]) for row in project.report["findings"]]
    assert (done.returncode, found) == (1, [("saved-tensor-modified", "train.py", 11)]), done.stderr
    must(python.with_name("gradsan"), "demo")
