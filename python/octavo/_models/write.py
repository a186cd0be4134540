"""Quantises a checkpoint into another, one file at a time."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from octavo._formats import writing
from octavo._formats.files import CPU, INDEX
from octavo._formats.matrix import Matrix, stacked, transposed, values
from octavo._formats.scheme import Scheme, is_packed
from octavo._models import compatibility, describe, folders, names, survey
from octavo._models.checkpoint import Checkpoint
from octavo._models.intake import Intake
from octavo._models.proxies import Catalogue
from octavo._models.recipe import Format, Recipe, Rounder
from octavo._models.slots import Slot
from octavo._operands import InputFormat

Report = Callable[[str, float | None], None]
"""Is told of each tensor that is done, with its relative error if it was quantised."""


@dataclass(frozen=True)
class _Job:
    """One quantised weight of the result."""

    name: str
    """The model's name for it, or an expert's key."""
    origin: str
    """A tensor of the source that it comes from, which decides its file."""
    shape: Sequence[int]
    scheme: Scheme
    read: Callable[[int | None], Tensor]
    """An expert of it, or with `None` the matrix that it is, as `[N, K]`."""
    is_transposed: bool = False


class Quantization:
    def __init__(
        self,
        checkpoint: Checkpoint,
        format: Format,
        skip: Sequence[str],
        block: int | None,
        input_format: InputFormat | None,
    ) -> None:
        if checkpoint.is_quantized:
            raise ValueError(
                f"{checkpoint.folder}: expected unquantised weights, got quantised ones"
            )
        plan = partial(Recipe.of, format=format, skip=skip, side=block, input_format=input_format)
        self._intake = Intake(checkpoint, plan=plan, is_dry=True)
        assert self._intake.recipe is not None
        self.recipe, self._files = self._intake.recipe, checkpoint.files
        self._companions = folders.companions(checkpoint.folder, self._files.paths)
        self._jobs: dict[str, _Job] = {}
        self._taken: set[str] = set()
        """The source's tensors that the jobs take the place of."""
        modules = self._plan_jobs()
        if not self._jobs:
            raise ValueError(f"{checkpoint.folder}: expected layers to quantise, but found none")
        self._writer = writing.Writer({key: job.scheme for key, job in self._jobs.items()})
        self._copied = [key for key in self._files.entries if key not in self._taken]
        shapes = {key: job.shape for key, job in self._jobs.items()}
        blanks = {x: torch.empty(self._files.entries[x].shape, device="meta") for x in self._copied}
        compatibility.unstack(self._intake.model, self._writer, blanks)
        copied = {key: blank.shape for key, blank in blanks.items()}
        settings = describe.config(self._intake.model, self._writer, modules, shapes, copied)
        self._config = checkpoint.config | {"quantization_config": settings}
        self.count = len(self._jobs) + len(self._copied)

    def write(self, out: Path, device: torch.device, report: Report) -> None:
        """config.json comes last, so that nothing loads the folder before it is whole."""
        rounder = Rounder({job.name: partial(job.read, None) for job in self._jobs.values()})
        keys: dict[Path, list[str]] = {path: [] for path in self._files.paths}
        for key in self._copied:
            keys[self._files.entries[key].path].append(key)
        for key, job in self._jobs.items():
            keys[self._files.entries[job.origin].path].append(key)
        batches = [batch for batch in keys.values() if batch]
        places: dict[str, str] = {}
        total, count = 0, len(batches)
        for number, batch in enumerate(batches, start=1):
            file = (
                f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            )
            sizes = self._write_file(batch, out / file, rounder, device, report)
            places |= dict.fromkeys(sizes, file)
            total += sum(sizes.values())
        if count > 1:
            _write_json(out / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
        for path in self._companions:
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._intake.checkpoint.folder / path, out / path)
        _write_json(out / "config.json", self._config)
        for path in out.glob("*.safetensors"):
            shutil.copymode(out / "config.json", path)  # safetensors makes its files private.

    def _plan_jobs(self) -> set[str]:
        """A matrix that is stored by itself keeps its name. The others are laid out afresh."""
        intake, recipe = self._intake, self.recipe
        owners = {
            f"{name}.{own}": name
            for name, module in recipe.modules.items()
            for own in survey.weight_names(module)
        }
        fused_with_others = {
            owners[target]
            for route in intake.routes.values()
            if not all(target in owners for target in route.targets)
            for target in route.targets
            if target in owners
        }
        afresh: dict[str, str] = {}
        for key, route in intake.routes.items():
            target = route.targets[0]
            if target not in owners or owners[target] in fused_with_others:
                continue
            self._taken.add(key)
            module, shape = recipe.modules[owners[target]], self._files.entries[key].shape
            is_unchanged = route.pattern is None or route.stacks_experts
            if len(shape) == 2 and key.endswith(".weight") and is_unchanged:
                flips = survey.is_transposed(module)
                read = partial(self._read_stored, key, flips)
                name = key if route.stacks_experts else target
                self._jobs[key] = _Job(name, key, shape, recipe.scheme(module), read, flips)
            else:
                afresh |= dict.fromkeys(route.targets, key)
        self._plan_afresh(afresh)
        return set(recipe.modules) - fused_with_others

    def _plan_afresh(self, origins: dict[str, str]) -> None:
        model, catalogue = self._intake.model, Catalogue()
        proxies, schemes = {}, {}
        for name in origins:
            module, _, own = name.rpartition(".")
            schemes[name] = self.recipe.scheme(self.recipe.modules[module])
            from_model = partial(self._read_from_model, module, own)
            proxies[name] = catalogue.proxy_of(name, self._intake.blanks[name].shape, from_model)
        if not proxies:
            return
        conversions = names.conversions_for_saving(model)
        kept = proxies if writing.Writer(schemes).takes_stacks else ()
        for key, proxy in names.stored_one_by_one(model, conversions, proxies, kept).items():
            first = catalogue.sheets(proxy)[0]
            shape = (*proxy.shape[:-1], self._intake.blanks[first.key].shape[-1])
            read = partial(_read_through, catalogue, proxy)
            name = first.key if proxies[first.key].dim() == 2 else key
            self._jobs[key] = _Job(name, origins[first.key], shape, schemes[first.key], read)

    def _read_stored(self, key: str, flips: bool, _: None) -> Tensor:
        weight = self._files.read(key)
        return weight.mT if flips else weight

    def _read_from_model(self, module: str, own: str, expert: int | None, device: Any) -> Matrix:
        return self._intake.read(Slot(module, own, False, expert), device)

    def _write_file(
        self, keys: Sequence[str], out: Path, rounder: Rounder, device: torch.device, report: Report
    ) -> dict[str, int]:
        tensors: dict[str, Tensor] = {}
        copies: dict[str, Tensor] = {}
        for key in keys:
            error = None
            if key in self._jobs:
                made, error = self._quantized(key, rounder, device)
                tensors |= made
            else:
                copies[key] = self._files.read(key)
            report(key, error)
        compatibility.unstack(self._intake.model, self._writer, copies)
        tensors |= copies
        try:
            save_file(tensors, out, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{out}: could not be written: {error}") from None
        return {key: tensor.nbytes for key, tensor in tensors.items()}

    def _quantized(
        self, key: str, rounder: Rounder, device: torch.device
    ) -> tuple[dict[str, Tensor], float]:
        """The tensors that stand for a weight, and its relative error."""
        job, parts, lost, whole = self._jobs[key], [], 0.0, 0.0
        place = f"{self._files.entries[job.origin].path}: {job.origin}"
        for expert in range(job.shape[0]) if len(job.shape) > 2 else [None]:
            weight = job.read(expert).to(device)
            parts.append(rounder.quantized(job.name, job.scheme, weight, place))
            lost += _squared_norm(values(parts[-1]).sub_(weight))
            whole += _squared_norm(weight)
        result = stacked(parts) if len(job.shape) > 2 else parts[0]
        if job.is_transposed and not is_packed(job.scheme.format, job.scheme.input_format):
            result = transposed(parts[0])
        assert result is not None
        assert not isinstance(result, Tensor)
        return self._writer.tensors(key, result), (lost / (whole or 1)) ** 0.5


def check(folder: Path) -> None:
    """Reads a checkpoint as `from_pretrained` would, but holds one matrix at a time."""
    Intake(Checkpoint(folder), is_dry=True).check_shapes()


def _read_through(catalogue: Catalogue, proxy: Tensor, expert: int | None) -> Tensor:
    matrix = catalogue.matrix(proxy if expert is None else proxy[expert], CPU)
    assert isinstance(matrix, Tensor)
    return matrix


def _squared_norm(values: Tensor) -> float:
    return float(
        torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32).double().square().sum()
    )


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
