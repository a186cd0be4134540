"""Runs clang-tidy on every source file, and through them on every header.

C++ files take their flags from the build folders given as arguments. clang cannot read nvcc's
flags, so CUDA files, and the example that builds on its own, get theirs here.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FLAGS = ["-std=c++20", f"-I{ROOT}/include", f"-I{ROOT}/src"]


def cuda_flags(nvcc: str) -> list[str]:
    toolkit = Path(nvcc).resolve().parents[1]
    return [
        *FLAGS,
        *("-x", "cuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib"),
        *(f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl"),
        "-Wno-unknown-cuda-version",
        "-Wno-unknown-attributes",  # nvcc's own, such as maxnreg.
    ]


def jobs(builds: list[Path]) -> dict[Path, list[str]]:
    found = {path: ["--", *FLAGS] for path in ROOT.glob("examples/**/*.cpp")}
    if nvcc := shutil.which("nvcc"):
        found |= {path: ["--", *cuda_flags(nvcc)] for path in ROOT.glob("src/**/*.cu")}
    else:
        print("nvcc was not found: the CUDA files are not checked")
    for build in builds:
        for entry in json.loads((build / "compile_commands.json").read_text()):
            found.setdefault(Path(entry["file"]), ["-p", str(build)])
    return found


def tidy(path: Path, arguments: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", str(path), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    work = jobs([Path(argument) for argument in sys.argv[1:]])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        clean = sum(pool.map(tidy, work, work.values()))
    print(f"clang-tidy: {clean} of {len(work)} files are clean")
    return 0 if clean == len(work) else 1


if __name__ == "__main__":
    sys.exit(main())
