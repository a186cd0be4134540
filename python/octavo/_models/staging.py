"""Makes a checkpoint's folder appear whole, or not at all."""

import contextlib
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
    out, source = (each.expanduser().resolve() for each in (out, source))
    if out == Path.cwd():
        raise ValueError(f"{out}: expected a folder to make, not the current one")
    if source.exists() and source.is_relative_to(out):
        raise ValueError(f"{out}: expected a folder apart from the model that is read")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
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
