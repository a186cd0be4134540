"""Makes a checkpoint's folder appear whole, or not at all."""

import contextlib
import filecmp
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from octavo._models import folders

_PARTIAL, _REPLACED = ".octavo-partial-", ".octavo-replaced-"


@contextlib.contextmanager
def staged(out: Path, source: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder within `out`, whose files move up only if the block succeeds.

    `out` itself is never replaced, as it may be a mount point, or have a mode or an owner to keep.
    """
    check_replaceable(out, source, overwrite)
    out = out.expanduser().resolve()
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    partial, replaced = (out / f"{each}{uuid.uuid4().hex[:8]}" for each in (_PARTIAL, _REPLACED))
    moves: list[tuple[Path, Path]] = []
    try:
        partial.mkdir(parents=True)
        yield partial
        _check_contents(out, source, overwrite)  # Files may have appeared meanwhile.
        # With config.json out first and in last, nothing loads a mixture.
        old, new = _contents(out), _contents(partial)
        replaced.mkdir()
        moves = [(path, replaced / path.name) for path in old]
        moves += [(path, out / path.name) for path in reversed(new)]
        for before, after in moves:
            before.rename(after)
    except BaseException:
        for before, after in reversed(moves):
            if os.path.lexists(after) and not os.path.lexists(before):
                after.rename(before)
        shutil.rmtree(partial, ignore_errors=True)
        for folder in (replaced, *made):
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
    for folder in (replaced, *out.glob(f"{_PARTIAL}*")):  # A killed run leaves its own.
        shutil.rmtree(folder, ignore_errors=True)


def check_replaceable(out: Path, source: Path, overwrite: bool) -> None:
    check_apart(out, source)
    if (out := out.expanduser().resolve()).exists():
        _check_contents(out, source, overwrite)


def check_apart(out: Path, source: Path) -> None:
    out = out.expanduser().resolve()
    if out == Path.cwd():
        raise ValueError(f"{out}: expected a folder to make, not the current one")
    if out.exists() and (shared := _first_shared(source.expanduser(), out)) is not None:
        raise ValueError(
            f"{out}: expected a folder apart from the model that is read, but {shared} leads there"
        )


def check_permitted(out: Path, overwrite: bool) -> None:
    if not overwrite and out.exists() and (not out.is_dir() or _contents(out)):
        raise FileExistsError(f"{out}: already exists; give --overwrite to replace it")


def _check_contents(out: Path, source: Path, overwrite: bool) -> None:
    check_permitted(out, overwrite)
    if out.is_dir() and not _contents(out):
        return
    if not (out / "config.json").is_file():
        raise FileExistsError(f"{out}: expected a checkpoint to replace, but it has no config.json")
    copied = set(folders.companions(source))
    for path in (each for top in _contents(out) for each in (top, *top.rglob("*"))):
        inner = path.relative_to(out)
        # Any checkpoint has the usual files, so they are no loss even if the new one's differ.
        is_usual = (
            inner.parent == Path()
            and inner.suffix != ".py"
            and any(map(inner.match, folders.USUAL_FILES))
        )
        is_copy = inner in copied and path.is_file() and filecmp.cmp(path, source / inner, False)
        if not (is_usual or is_copy or (path.is_dir() and not path.is_symlink())):
            raise FileExistsError(
                f"{out}: expected only a checkpoint to replace, but {inner} would be lost"
            )


def _contents(folder: Path) -> list[Path]:
    """config.json first, and without what a file system or a killed run has left."""
    paths = (
        each for each in folder.iterdir() if not each.name.startswith((_PARTIAL, "lost+found"))
    )
    return sorted(paths, key=lambda path: path.name != "config.json")


def _first_shared(source: Path, out: Path) -> Path | None:
    """A path of the source that leads into `out` or through it, if there is one."""
    waiting, seen = [source.absolute()], set()
    while waiting:
        path = waiting.pop()
        if not path.exists():
            continue
        is_subfolder = path != source.absolute() and path.is_dir() and not path.is_symlink()
        if is_subfolder and (
            folders.is_a_result(path) or (path.samefile(out) and not _contents(path))
        ):
            continue
        # By identity, as a second mount or a file system that ignores case gives `out` two names.
        if any(step.samefile(out) for step in _steps_to(path)):
            return path
        if path.is_dir() and path.resolve() not in seen and os.access(path, os.R_OK | os.X_OK):
            seen.add(path.resolve())
            waiting.extend(path.iterdir())
    return None


def _steps_to(path: Path) -> Iterator[Path]:
    """What an existing path needs: its target, and the folders above that and above each link."""
    yield from (path.resolve(), *path.resolve().parents)
    for step in (path, *path.parents):
        if step.is_symlink():
            yield from _steps_to(step.parent)
            yield from _steps_to(step.parent / step.readlink())
