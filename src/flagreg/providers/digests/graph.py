"""Follows names through a library's source files, and digests all that a function reaches."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from flagreg.manifest.lock import DIGEST_LENGTH
from flagreg.providers.digests import module as modules
from flagreg.providers.digests.module import EFFECTS, STAR, Statement
from flagreg.providers.digests.syntax import Chain, Import


class Reference(NamedTuple):
    """A chain of names in a module, or with none the whole module."""

    module: Path
    """Its file without the suffix, or its folder."""
    chain: Chain = ()


Reached = Reference | str
"""More to follow, or text that is part of the digest."""


class SourceGraph:
    """The references in a library's source. Where it is unsure, it reaches more."""

    def __init__(self, root: Path, folders: Sequence[Path] = ()) -> None:
        """`root` is the library's folder or file. It imports top-level names from `folders`."""
        self.root, self._folders = module_of(root), folders
        self.statements: Callable[[Path], dict[str, list[Statement]]] = cache(_statements)
        self._exists: Callable[[Path], bool] = cache(_exists)
        self._reached: Callable[[Reference], list[Reached]] = cache(self._hashed)

    def digest(self, starts: Iterable[Reference]) -> str:
        seen: set[Reached] = set(starts)
        pending = list(seen)
        while pending:
            if isinstance(reference := pending.pop(), Reference):
                pending += (new := set(self._reached(reference)) - seen)
                seen |= new
        parts = sorted(each for each in seen if isinstance(each, str))
        return _hash("".join(parts))[:DIGEST_LENGTH]

    def _hashed(self, reference: Reference) -> list[Reached]:
        return [_hash(x) if isinstance(x, str) else x for x in self.follow(reference)]

    def follow(self, reference: Reference) -> Iterator[Reached]:
        """What one reference leads to directly."""
        module, chain = reference
        names = self.statements(module)
        if not chain:
            yield from (Reference(module, (name,)) for name in names)
            return
        name, rest = chain[0], chain[1:]
        own = names.get(name, [])
        yield Reference(module, (EFFECTS,))
        if own:
            # `import a` and `import a.b` bind the same thing, so either may be left out.
            texts = (text for text, _ in groupby(statement.text for statement in own))
            yield "\n".join([self.label(module), name, *texts])
        for statement in own:
            yield from self.uses(module, statement, rest)
        for target in self._starred(module, name):
            yield Reference(target, chain)
        if (rest or not own) and self._exists(module / name):
            yield Reference(module / name, rest)

    def uses(self, module: Path, statement: Statement, rest: Chain = ()) -> Iterator[Reached]:
        """What a statement refers to. `rest` is what is asked of a name that it imports."""
        if isinstance(target := statement.code, Import):
            chain = () if target.chain == (STAR,) else target.chain + rest
            yield from self.imports(module, target._replace(chain=chain))
        for use in statement.uses:
            if isinstance(use, Import):
                yield from self.imports(module, use)
            else:
                yield Reference(module, use)

    def imports(self, module: Path, target: Import) -> Iterator[Reached]:
        """What an import in a module leads to. Other packages are no part of a digest."""
        if (found := self._find(module, target)) is None:
            return
        if found == module and target.chain:  # `from . import x`, in the package's own file
            yield Reference(found / target.chain[0], target.chain[1:])
        else:
            yield Reference(found, target.chain)

    def defines(self, module: Path, name: str, via: tuple[Path, ...] = ()) -> bool:
        return name in self.statements(module) or any(self._starred(module, name, via))

    def label(self, module: Path) -> str:
        """A name for a module or a file that is the same wherever the library is installed."""
        is_own = module.is_relative_to(self.root)
        return module.relative_to(self.root).as_posix() if is_own else module.name

    def _starred(self, module: Path, name: str, via: tuple[Path, ...] = ()) -> Iterator[Path]:
        """The modules from which `import *` may bring a name."""
        for statement in self.statements(module).get(STAR, ()) if name != EFFECTS else ():
            assert isinstance(statement.code, Import)
            target = self._find(module, statement.code)
            if target and target not in via and self.defines(target, name, (*via, module)):
                yield target

    def _find(self, module: Path, target: Import) -> Path | None:
        parts = target.module.split(".") if target.module else []
        if target.level:
            package = module if module.is_dir() else module.parent
            folders = [[package, *package.parents][target.level - 1]]
        else:
            folders = [self.root.parent] if parts[0] == self.root.name else list(self._folders)
        return next(filter(self._exists, (folder.joinpath(*parts) for folder in folders)), None)


def module_of(file: Path) -> Path:
    return file.parent if file.name == "__init__.py" else file.with_suffix("")


def _exists(module: Path) -> bool:
    return module.is_dir() or module.with_suffix(".py").is_file()


def _statements(module: Path) -> dict[str, list[Statement]]:
    files = filter(Path.is_file, (module / "__init__.py", module.with_suffix(".py")))
    return modules.statements(file.read_bytes()) if (file := next(files, None)) else {}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
