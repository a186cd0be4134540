"""A checkpoint's folder, and the files in it that travel with the weights."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from octavo._formats.files import INDEX
from octavo._formats.reading import SETTINGS_FILES

# What a model needs in order to run, and its licence.
USUAL_FILES = (
    "config.json", "model*.safetensors", INDEX, "tokenizer*.json", "tekken.json", "*.model",
    "*.tiktoken", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json",
    "chat_template.*", "generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*",
)  # fmt: skip
# Other programs' copies of the weights, and what training left.
_OTHER_WEIGHTS = (
    "pytorch_model*.bin*", "consolidated*.safetensors*", "consolidated*.pth", "model*.pth",
    "tf_model*", "flax_model*", "rust_model.ot", "model.ckpt*", "*.gguf", "*.onnx", "*.tflite",
    "original/*", "onnx/*", "openvino/*", "coreml/*", "metal/*", "checkpoint-*/*", "optimizer.pt",
)  # fmt: skip


def find_folder(source: str | Path, revision: str | None = None, is_whole: bool = False) -> Path:
    """A folder as it is, or else a download from the hub: the usual files, unless `is_whole`."""
    if Path(source).expanduser().is_dir():
        return Path(source).expanduser()
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or Path(source).exists():
        raise FileNotFoundError(f"{source}: expected a checkpoint's folder, but there is none")
    from huggingface_hub import snapshot_download

    wanted = None if is_whole else [*USUAL_FILES, *SETTINGS_FILES]
    unwanted = [*_OTHER_WEIGHTS] if is_whole else ["*.py", "*/*"]
    try:
        return Path(
            snapshot_download(
                source, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
            )
        )
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise FileNotFoundError(
            f"{source}: expected a folder or a model on the hub: {reason}"
        ) from error


def companions(folder: Path, weights: Collection[Path] = ()) -> list[Path]:
    """Every file but the weights, config.json and hidden ones, by its path within the folder."""
    rewritten = {
        *weights,
        folder / "config.json",
        folder / INDEX,
        *folder.glob("model*.safetensors"),
    }
    return [x for x in _files_in(folder, Path(), {folder.resolve()}) if folder / x not in rewritten]


def is_a_result(folder: Path) -> bool:
    """A quantised checkpoint that lies within its source's folder is no part of that source."""
    config = folder / "config.json"
    return config.is_file() and b'"quantization_config"' in config.read_bytes()


def _files_in(folder: Path, inner: Path, above: set[Path]) -> Iterator[Path]:
    for path in sorted((folder / inner).iterdir()):
        name = f"{inner / path.name}{'/' if path.is_dir() else ''}"
        if path.name.startswith(".") or any(fnmatchcase(name, each) for each in _OTHER_WEIGHTS):
            continue
        if path.is_file():
            yield inner / path.name
        elif not path.is_dir() or is_a_result(path):
            continue
        elif not any(each.is_relative_to(path.resolve()) for each in above):
            yield from _files_in(folder, inner / path.name, above | {path.resolve()})
