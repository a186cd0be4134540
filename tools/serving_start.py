"""One start of vLLM for time_serving.py, in the process that imports this."""

import json
import os
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from timeit import repeat
from typing import Any

import torch
import vllm
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

import octavo
from serving_models import config_of, randomise

BATCHES, PREFILL = (1, 16, 128), 4096
PROMPT = 64
# Decoding is timed in windows of steps, with a margin in which requests join and leave.
WINDOW, WINDOWS, MARGIN = 8, 6, 6


class Loader(DummyModelLoader):  # type: ignore[misc]
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        randomise(model)


def options_of(config: dict[str, Any], side: str) -> dict[str, Any]:
    """A side is `octavo`, `stock`, or back ends such as `linear=marlin,moe=triton`."""
    named = (each.split("=") for each in side.split(",") if "=" in each)
    token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"]
    tokens = (max(BATCHES) + 2) * (PROMPT + WINDOW * WINDOWS + 16)  # 16 is a page.
    return {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,  # The prompts repeat.
        "max_model_len": PREFILL + 1,
        "max_num_seqs": max(BATCHES),
        "max_num_batched_tokens": max(BATCHES) * PROMPT,
        "kv_cache_memory_bytes": tokens * token_bytes * config["head_dim"],
        "gpu_memory_utilization": 0.01,  # With the line above, only what must be free at first.
        "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
        "additional_config": {"octavo": True} if side == "octavo" else {},
    } | {f"{kind}_backend": backend for kind, backend in named}


class Start:
    def __init__(self, model: str, side: str) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The loader and the profiler are here.
        register_model_loader("dummy")(Loader)
        config, began = config_of(model), time.perf_counter()
        self.folder = tempfile.TemporaryDirectory()
        Path(self.folder.name, "config.json").write_text(json.dumps(config))
        self.llm = vllm.LLM(self.folder.name, **options_of(config, side))
        [kernels] = self.llm.apply_model(kernels_of)
        if side == "octavo" and not any("Octavo" in each for each in kernels.values()):
            raise RuntimeError(f"Octavo took no layer of {model}, which has {kernels}")
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(config["vocab_size"], (2 * PREFILL,), generator=generator)
        # Some kernels are compiled at their first use, which is part of starting.
        self.prefill()
        for batch in BATCHES:
            self.enqueue(batch, PROMPT, MARGIN)
            results = self.llm.wait_for_completion(use_tqdm=False)
        self.facts = {
            "model": model,
            "side": side,
            "device": torch.cuda.get_device_name(),
            "versions": {each.__name__: str(each.__version__) for each in (octavo, torch, vllm)},
            "start_s": round(time.perf_counter() - began, 1),
            "weight_bytes": self.llm.collective_rpc(lambda x: x.model_runner.model_memory_usage)[0],
            "kernels": kernels,
            # Far fewer than the batch would mean NaNs, or routing that is not lifelike.
            "distinct_tokens": len({each.outputs[0].token_ids[-1] for each in results}),
        }

    def enqueue(self, batch: int, length: int, steps: int) -> None:
        rows = self.tokens[: batch * length].view(batch, length).tolist()
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False
        )
        self.llm.enqueue([{"prompt_token_ids": row} for row in rows], sampling, use_tqdm=False)

    def prefill(self) -> None:
        self.enqueue(1, PREFILL, 1)
        self.llm.wait_for_completion(use_tqdm=False)

    @contextmanager
    def decoding(self, batch: int, steps: int) -> Iterator[Callable[[], object]]:
        """Yields a function that takes a step, with every request past its prompt."""
        engine = self.llm.llm_engine
        self.enqueue(batch, PROMPT, steps + 2 * MARGIN)
        for _ in range(MARGIN):
            engine.step()
        yield engine.step
        if engine.get_num_unfinished_requests() != batch:
            raise RuntimeError(f"some steps had fewer than {batch} requests")
        self.llm.wait_for_completion(use_tqdm=False)

    def step_us(self) -> dict[str, float]:
        seconds = {}
        for batch in BATCHES:
            with self.decoding(batch, WINDOW * WINDOWS) as step:
                windows = repeat(step, number=WINDOW, repeat=WINDOWS)
            seconds[f"batch {batch}"] = statistics.median(windows) / WINDOW
        seconds["prefill"] = statistics.median(repeat(self.prefill, number=1, repeat=5))
        return {name: round(each * 1e6, 1) for name, each in seconds.items()}

    def profiles(self) -> dict[str, list[dict[str, Any]]]:
        profiles = {}
        for batch in BATCHES:
            with self.decoding(batch, WINDOW) as step:
                profiles[f"batch {batch}"] = profile(step, WINDOW)
        return profiles | {"prefill": profile(self.prefill, 1)}


def profile(step: Callable[[], object], steps: int) -> list[dict[str, Any]]:
    """A kernel may start early and wait for the one before, so overlaps count for the earlier."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    recorder: Any = profiler.profiler
    events = [x for x in recorder.kineto_results.events() if x.device_type().name == "CUDA"]
    busy_ns: Counter[str] = Counter()
    calls, busy_until = Counter(event.name() for event in events), 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        end = max(busy_until, event.start_ns() + event.duration_ns())
        busy_ns[event.name()] += end - max(busy_until, event.start_ns())
        busy_until = end
    return [
        {"kernel": name[:200], "calls": calls[name] / steps, "us": round(ns / steps / 1e3, 1)}
        for name, ns in busy_ns.most_common()
    ]


def kernels_of(model: torch.nn.Module) -> dict[str, str]:
    """The classes of the method and the kernel, for each kind of quantised layer."""
    kernels = {}
    for name, layer in model.named_modules():
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        parts = [x for x in getattr(method, "__dict__", {}).values() if isinstance(x, LinearKernel)]
        if moe := getattr(method, "moe_kernel", None):
            parts.append(moe.fused_experts)
        if parts:
            classes = (type(each).__name__ for each in (method, *parts))
            kernels[re.sub(r"\b\d+\b", "*", name)] = " ".join(classes)
    return kernels
