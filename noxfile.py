"""The project's tasks. `nox --list` describes them."""

import fcntl
import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox
from packaging.requirements import Requirement

# Bytecode is left for Python to write, as it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
STACK = nox.project.dependency_groups(PROJECT, "stack")
PARALLEL = ("--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal")
CORE_TESTS = ("tests/manifests", "tests/provenance", "tests/released", "tests/review")
CORE_TESTS += ("--ignore=tests/review/test_page.py",)  # it imports playwright
HARDWARE_TESTS = ("-m", "hardware", *PARALLEL[:2])
# These have no hardware test, and import packages that hw-tests does not install.
HARDWARE_TESTS += ("--ignore=tests/manifests", "--ignore=tests/review")
HARDWARE_TESTS_NEED = ("expecttest", "hypothesis", "pytest", "pytest-xdist")
OLDEST_SIMULATOR_TESTS = (
    *(f"tests/dispatch/test_{name}.py" for name in ("conditions", "fall_back", "modes")),
    "tests/repairs/test_remedies.py",
)
REPLAY = "tests/portable_replay.py"
ASCEND = ("triton-ascend==3.6.0.post4", "numpy", "pybind11", "setuptools")
NO_HARDWARE = 3  # the exit status of flagreg.verify.detect
SIMULATED = "SIMULATOR: these tests run on the simulator, and prove nothing about hardware"


def install(session: nox.Session, group: str) -> None:
    wanted = nox.project.dependency_groups(PROJECT, group)
    if set(STACK) <= set(wanted):
        add_stack(session)
    # Python compiles the modules that are imported, which are few of those that torch ships.
    session.install("--no-compile", *wanted, "-e", ".")


def add_stack(session: nox.Session) -> None:
    """Lets a session import torch, Triton and FlagGems, which are installed once for all."""
    if session.venv_backend == "none":
        return
    venv = Path(session.virtualenv.location)
    site, cache = next(venv.glob("lib/python*/site-packages")), venv.parent / ".cache"
    # Outside a `site-packages`, Hypothesis takes them for our own source, and parses each module.
    folder = cache / "-".join([site.parent.name, *STACK]) / "site-packages"
    partial = cache / "partial"
    cache.mkdir(exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            session.install("--no-compile", "--target", str(partial), *STACK)
            folder.parent.mkdir(exist_ok=True)
            partial.rename(folder)
    (site / "stack.pth").write_text(f"{folder}\n")


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Train a transformer block on simulated gcu300, and show which ops ran where."""
    install(session, "stack")
    session.run("python", "examples/train_block.py")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Those that need a GPU skip without one."""
    install(session, "test")
    session.run("pytest", *PARALLEL, *session.posargs)


@nox.session(default=False)
def quick(session: nox.Session) -> None:
    """Test the core, which needs no torch: manifests, rules, provenance and review."""
    # Building flagreg itself on each run would take a fifth of the time.
    wanted = [*PROJECT["project"]["dependencies"], *nox.project.dependency_groups(PROJECT, "quick")]
    session.install(*wanted)
    session.env["PYTHONPATH"] = str(ROOT / "src")
    session.run("pytest", *PARALLEL, "-m", "not slow", *CORE_TESTS, *session.posargs)


@nox.session(default=False, venv_backend="micromamba|mamba|conda", python="3.11")
def oldest(session: nox.Session) -> None:
    """Test torch 2.7 with Triton 3.1, and the oldest Tritons that the simulator and Gluon take."""
    # PyPI's torch 2.7 is a CUDA build of several GB, and insists on a newer Triton.
    session.conda_install("pytorch=2.7.0=cpu_generic*", "numpy=1.26.4", channel="conda-forge")
    session.install("--no-compile", "-e", ".[runtime]", "flag_gems==5.0.2", "hypothesis", "pytest")
    session.install("--no-compile", "triton==3.1.0")
    session.run("pytest", "tests/dispatch/test_vendor_stacks.py", *session.posargs)
    session.install("--no-compile", "triton==3.5.1")
    session.run("pytest", *OLDEST_SIMULATOR_TESTS, *session.posargs)
    session.run("python", "examples/train_block.py", silent=True)
    session.install("--no-compile", "triton==3.6.0")  # the oldest that Gluon attention takes
    session.run("pytest", "tests/kernels", "-k", "with_no_spills or compiles_to", *session.posargs)
    session.notify("oldest-kernels", [])


@nox.session(name="oldest-kernels", default=False)
def oldest_kernels(session: nox.Session) -> None:
    """Compile every portable kernel with Triton 3.1, and run it in that release's interpreter."""
    launches = record_portable_launches(session)
    folder = Path(session.virtualenv.location, "triton-3.1")
    if not folder.exists():
        session.install("--no-compile", "--no-deps", "--target", str(folder), "triton==3.1.0")
    for target in ("interpreter", "sm90"):
        replay = ["python", REPLAY, launches, target, *session.posargs]
        session.run(*replay, env={"PYTHONPATH": str(folder)})


@nox.session(default=False)
def npu(session: nox.Session) -> None:
    """Lower every portable kernel to LLVM IR with triton-ascend, which needs no NPU for that."""
    launches = record_portable_launches(session)
    venv = Path(session.virtualenv.location, "ascend")  # its package is called `triton` too
    python = str(venv / "bin" / "python")
    session.run("python", "-m", "venv", str(venv))
    # What else it asks for is for its profiler.
    session.run(python, "-m", "pip", "install", "--no-compile", "--no-deps", *ASCEND, silent=True)
    # It reads the toolkit's version from this file, and needs no more of it until machine code.
    version = venv / "toolkit" / f"{platform.machine()}-linux" / "ascend_toolkit_install.info"
    version.parent.mkdir(parents=True, exist_ok=True)
    version.touch()
    replay = [python, REPLAY, launches, "Ascend910B4", "--skip=float64|pairs", *session.posargs]
    session.run(*replay, env={"ASCEND_HOME_PATH": str(venv / "toolkit")})  # the chip has no float64


def record_portable_launches(session: nox.Session) -> str:
    """Makes calls that reach every portable kernel. Returns the file of their launches."""
    install(session, "stack")
    launches = str(Path(session.create_tmp(), "launches.pickle"))
    session.run("python", "tests/portable_calls.py", launches)
    return launches


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff, mypy and the import contracts, and check the bundled manifests and inventory."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
    session.run("flagreg", "check")
    # What composite ops call takes a minute to derive, so a `long` test compares that.
    bundled = json.loads((ROOT / "src/flagreg/ops/inventory.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        tables = Path(folder, "inventory.json")
        tables.write_text(json.dumps(bundled | {"composites": {}}))
        session.run("flagreg", "inventory", "--check", "-o", str(tables))


@nox.session(default=False)
def review(session: nox.Session) -> None:
    """Show what this branch does to the manifests, with no torch: `-- [REV] [options of diff]`."""
    options = list(session.posargs)
    base = options.pop(0) if options and not options[0].startswith("-") else main_branch()
    page = Path(session.create_tmp(), "report.html")
    session.install("-e", ".")
    session.run("flagreg", "check", "--all")
    session.run("flagreg", "report", "--all", "--output", str(page))
    session.log(f"every op's status is in {page}")
    session.run("flagreg", "diff", f"--base={base}", *options)


def main_branch() -> str:
    def exists(name: str) -> bool:
        found = subprocess.run(["git", "rev-parse", "--verify", name], capture_output=True)
        return found.returncode == 0

    return next(filter(exists, ("origin/HEAD", "origin/main", "main")), "HEAD")


@nox.session(name="hw-tests", default=False, venv_backend="none")
def hw_tests(session: nox.Session) -> None:
    """Verify a manifest on this machine's accelerator: `-- [MANIFEST] [options of verify]`.

    With no accelerator it uses the simulator, unless --require-hardware is given.
    """
    options = [option for option in session.posargs if option != "--require-hardware"]
    required = options != session.posargs
    manifest = [options.pop(0)] if options and not options[0].startswith("-") else []
    absent, env = f"{sys.executable} has no torch", {}
    if "--simulate" in options:
        absent = "--simulate was given"
    if importlib.util.find_spec("torch"):
        env = beside_vendors_torch(session)
    if env and "--simulate" not in options:
        detect = [sys.executable, "-m", "flagreg.tools.verify.detect", *manifest]
        found = subprocess.run(
            detect,
            env=os.environ | env,
            stdout=subprocess.PIPE,
            text=True,
            cwd=session.invoked_from,
        )
        absent = found.stdout.strip()
        if found.returncode == 0:
            verify_on_hardware(session, absent.splitlines()[-1], options, env)
            return
        if found.returncode != NO_HARDWARE:
            session.error(f"cannot tell which accelerator this is. {absent}")
    if required:
        session.error(f"--require-hardware, but there is no accelerator: {absent}")

    arguments = [*(manifest or ["gcu300"]), "--simulate", *options]
    session.warn(f"{SIMULATED} ({absent})")
    if env and all(map(importlib.util.find_spec, ("triton", "flag_gems"))):
        verify_on_simulator(session, sys.executable, arguments, env)
    else:
        session.notify("simulator-tests", arguments)


@nox.session(name="simulator-tests", default=False)
def simulator_tests(session: nox.Session) -> None:
    """What hw-tests turns to when it has no torch: install the stack, and use the simulator."""
    install(session, "stack")
    verify_on_simulator(session, "python", session.posargs or ["gcu300", "--simulate"], {})


def beside_vendors_torch(session: nox.Session) -> dict[str, str]:
    """Make flagreg importable by this interpreter, and leave the vendor's packages untouched."""
    extras = ROOT / ".nox" / f"hw-tests-{sys.implementation.cache_tag}"
    sys.path.append(str(extras))
    wanted = [*PROJECT["project"]["dependencies"], *HARDWARE_TESTS_NEED]
    if missing := [text for text in wanted if not is_installed(Requirement(text))]:
        pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--target", str(extras)]
        session.run(*pip, *missing, silent=True)
    paths = [str(ROOT / "src"), str(extras), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def is_installed(requirement: Requirement) -> bool:
    found = importlib.metadata.distributions(name=requirement.name)
    return any(requirement.specifier.contains(each.version, prereleases=True) for each in found)


def verify_on_hardware(
    session: nox.Session, manifest: str, options: list[str], env: dict[str, str]
) -> None:
    try:
        with session.chdir(session.invoked_from):
            session.run(sys.executable, "-m", "flagreg", "verify", manifest, *options, env=env)
    except nox.command.CommandFailed:
        session.run(sys.executable, "-m", "pytest", *HARDWARE_TESTS, env=env)
        raise
    session.run(sys.executable, "-m", "pytest", *HARDWARE_TESTS, env=env)


def verify_on_simulator(
    session: nox.Session, python: str, arguments: list[str], env: dict[str, str]
) -> None:
    try:
        with session.chdir(session.invoked_from):
            session.run(python, "-m", "flagreg", "verify", *arguments, env=env)
    finally:
        session.warn(SIMULATED)


@nox.session(default=False)
def minilm(session: nox.Session) -> None:
    """Run a pretrained all-MiniLM-L6-v2 on simulated gcu300. It downloads the model."""
    install(session, "examples")
    session.run("python", "examples/minilm.py")


@nox.session(default=False)
def survey(session: nox.Session) -> None:
    """Train transformers' architectures, cut small, on simulated gcu300 or the given manifest."""
    install(session, "examples")
    options = session.posargs or ["gcu300", "--simulate", "--defects"]
    session.run("python", "benchmarks/on_device.py", "--survey", *options)


@nox.session(reuse_venv=False)
def package(session: nox.Session) -> None:
    """Install from the sdist's wheel and from a git URL, and work outside the checkout."""
    session.install("build")
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", "-m", "build", "--outdir", "dist", str(ROOT), silent=True)
        session.install(*map(str, Path("dist").glob("*.whl")))
        session.run("flagreg", "check")  # torch is not installed yet
        session.run("flagreg", "export", "gcu300", "--to=vllm", "-o", "list.yaml", silent=True)
        session.run(
            "flagreg", "import", "list.yaml", "--extends=sm90", "-o", "my.toml", silent=True
        )
        session.run("flagreg", "diff", "sm90", "my.toml", silent=True)
        session.run("flagreg", "report", "my.toml", silent=True)
        add_stack(session)
        shutil.copy(ROOT / "examples" / "train_block.py", folder)
        session.run("python", "train_block.py", silent=True)

        session.install("--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
        session.run("flagreg", "check")
        session.run("python", "train_block.py", silent=True)
