"""The project's tasks. `nox --list` describes them."""

import shutil
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")


def install(session: nox.Session, group: str) -> None:
    session.install(*nox.project.dependency_groups(PROJECT, group), "-e", ".")


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Train a transformer block on simulated gcu300, and show which ops ran where."""
    install(session, "stack")
    session.run("python", "examples/train_block.py")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Those that need a GPU skip without one."""
    install(session, "test")
    session.run("pytest", "--numprocesses=auto", "--maxprocesses=8", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff, mypy and the import contract, and check the bundled manifests and inventory."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
    session.run("flagreg", "check")
    session.run("flagreg", "inventory", "--check")


@nox.session(default=False)
def minilm(session: nox.Session) -> None:
    """Run a pretrained all-MiniLM-L6-v2 on simulated gcu300. It downloads the model."""
    install(session, "examples")
    session.run("python", "examples/minilm.py")


@nox.session(reuse_venv=False)
def package(session: nox.Session) -> None:
    """Install from the sdist's wheel and from a git URL, and work outside the checkout."""
    session.install("build")
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "build", "--outdir", "dist", str(ROOT), silent=True)
        session.install(*map(str, Path("dist").glob("*.whl")))
        session.run("flagreg", "check")  # torch is not installed yet
        session.install(*nox.project.dependency_groups(PROJECT, "stack"))
        shutil.copy(ROOT / "examples" / "train_block.py", folder)
        session.run("python", "train_block.py", silent=True)

        session.install("--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
        session.run("flagreg", "check")
        session.run("python", "train_block.py", silent=True)
