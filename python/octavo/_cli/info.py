"""Show the devices, their back ends, and the plan for a shape."""

import argparse

import torch

import octavo
from octavo import _native
from octavo._cli import common
from octavo._devices import why_unusable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape",
        type=common.positive,
        nargs=3,
        metavar=("M", "N", "K"),
        help="show the plan for [M, K] by [N, K], with 128 x 128 blocks",
    )


def run(args: argparse.Namespace) -> None:
    for_gpus = ", sm80, sm90" if _native.ops.has_cuda() else "; built without nvcc"
    print(f"octavo {octavo.__version__}, torch {torch.__version__}")
    print(f"back ends: reference, cpu ({_native.ops.cpu_isas()}){for_gpus}")
    print(f"cpu: {common.describe(torch.device('cpu'))}")
    if not torch.cuda.is_available():
        print("cuda: PyTorch finds no device")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        state = why_unusable(index) or common.describe(torch.device("cuda", index))
        print(f"cuda:{index}: {state} (sm{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs)")
    if args.shape:
        device = common.best_device()
        plan = _native.ops.plan_for_shape
        print(f"plan on {device}: {plan(*args.shape, common.native_index(device))}")
        if device.type == "cpu":
            print(f"plan on an H100: {plan(*args.shape, None)}")
