"""Makes a checkpoint's folder appear whole, or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from octavo._models import files


@contextlib.contextmanager
def staged(out: Path, source: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder beside `out`, which takes its name only if the block succeeds."""
    check_replaceable(out, source, overwrite)
    out = out.expanduser().resolve()
    partial, replaced = (
        out.with_name(f".{out.name}.{each}-{uuid.uuid4().hex[:8]}")
        for each in ("partial", "replaced")
    )
    partial.mkdir(parents=True)
    try:
        yield partial
        check_replaceable(out, source, overwrite)  # It may have appeared meanwhile.
        if out.exists():
            out.rename(replaced)
        partial.rename(out)
    except BaseException:
        if replaced.exists() and not out.exists():
            replaced.rename(out)
        shutil.rmtree(partial, ignore_errors=True)
        raise
    shutil.rmtree(replaced, ignore_errors=True)


def check_replaceable(out: Path, source: Path, overwrite: bool) -> None:
    out = out.expanduser().resolve()
    if out == Path.cwd():
        raise ValueError(f"{out}: expected a folder to make, not the current one")
    if not out.exists():
        return
    if (shared := _first_shared(source.expanduser(), out)) is not None:
        raise ValueError(
            f"{out}: expected a folder apart from the model that is read, but {shared} leads there"
        )
    if out.is_dir() and not any(out.iterdir()):
        return
    if not overwrite:
        raise FileExistsError(f"{out}: already exists; give --overwrite to replace it")
    if not (out / "config.json").is_file():
        raise FileExistsError(f"{out}: expected a checkpoint to replace, but it has no config.json")
    ours = ("config.json", "model*.safetensors", files.INDEX, *files.COMPANIONS)
    for path in out.iterdir():
        if path.is_dir() or path.suffix == ".py" or not any(map(path.match, ours)):
            raise FileExistsError(
                f"{out}: expected only a checkpoint to replace, but {path.name} would be lost"
            )


def _first_shared(source: Path, out: Path) -> Path | None:
    """A path of the source that leads into `out` or through it, if there is one."""
    waiting, seen = [source.absolute()], set()
    while waiting:
        path = waiting.pop()
        if not path.exists():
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
