"""Turning a traced graph into machine code: with AOTInductor on a CPU, as a CUDA graph on a GPU."""

import hashlib
import logging
import os
import platform
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor
from torch.fx import GraphModule

from voltrl.evaluation.episodes import own_streams
from voltrl.utils.devices import to_device

Kernel = Callable[[list[Tensor]], list[Tensor]]

_OPTIONS = {
    # These loops are too short for threads. Matrix products still use torch's.
    "cpp.threads": 1,
    "compile_threads": 1,
    # Draw and round as eager code does.
    "fallback_random": True,
    "emulate_precision_casts": True,
    # The patterns would undo `DECOMPOSITIONS`.
    "pattern_matcher": False,
}
# The most columns of a product that `_product` takes away from BLAS.
_THIN = 4
# On import, this module of torch warns that a machine without a GPU has no CUDA.
logging.getLogger("torch.utils.cpp_extension").addFilter(lambda x: "CUDA runtime" not in str(x.msg))


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor would call is installed."""
    usual = {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    return shutil.which(os.environ.get("CXX", usual)) is not None


def numbers(values: Sequence[float], device: torch.device) -> Tensor:
    """The values as one tensor, made in a third of the time that `torch.tensor` takes."""
    return to_device(torch.from_numpy(np.array(values, np.float32)), device)


def compiled(graph: GraphModule, examples: list[Tensor], kept: list[Tensor]) -> Kernel:
    """The graph, for inputs of the examples' shapes. `kept` are those that it changes in place."""
    if not examples[0].is_cpu:
        return _captured(graph, kept)
    constants = [getattr(graph, x.target).tolist() for x in graph.graph.find_nodes(op="get_attr")]
    layouts = [(x.shape, x.stride(), x.dtype) for x in examples]
    made_by = (Path(__file__).read_bytes(), torch.__version__, _processor())
    about = (graph.code, constants, layouts, made_by)
    folder = user_cache_path("voltrl", ensure_exists=True)
    file = folder / f"step-{hashlib.sha256(repr(about).encode()).hexdigest()[:32]}.pt2"
    # The ranks and the runs of a sweep all need the same file, and only one should compile it.
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            _build(graph, examples, file)
    # The package's own call would check and rebuild its arguments' structure at every step.
    return torch._inductor.aoti_load_package(str(file), run_single_threaded=True).loader.boxed_run


def _build(graph: GraphModule, examples: list[Tensor], file: Path) -> None:
    print(f"Compiling the gradient step. Later runs will find it in {file.parent}.")
    draft = file.with_suffix(".draft.pt2")
    # A run must draw the same numbers whether or not it finds the file.
    with own_streams():
        # The code is made for these very strides, and never checks them. `clone` would change some.
        alike = (x.new_empty_strided(x.shape, x.stride()) for x in examples)
        program = torch.export.export(graph, tuple(alike))
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(draft), inductor_configs=dict(_OPTIONS)
        )
    draft.replace(file)


def _captured(graph: GraphModule, kept: list[Tensor]) -> Kernel:
    for tensor in kept:
        torch._dynamo.mark_static_address(tensor)
    run = torch.no_grad()(torch.compile(graph, mode="reduce-overhead", dynamic=False))
    # A CUDA graph writes its next results over its last.
    return lambda inputs: [x.clone() for x in run(*inputs)]


def _processor() -> list[str]:
    """What the processor can do, since machines that share a home folder may differ in that."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.node()]
    return [
        platform.machine(),
        next((x for x in lines if x.startswith(("flags", "Features"))), lines[0]),
    ]


# Quicker forms of the operations that take most of a small network's time on a CPU


def _product(left: Tensor, right: Tensor) -> Any:
    """BLAS is several times too slow on a product with only a few columns."""
    if left.dtype != torch.float32 or right.shape[1] > _THIN or min(left.shape) <= _THIN:
        return NotImplemented
    if left.is_contiguous():
        return (left[:, None] * right.T.contiguous()).sum(2)
    return (right.T @ left.T).T.contiguous()


def _product_plus(
    bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Any:
    """BLAS would first copy the bias into every row. The next loop can add it for nothing."""
    if bias.ndim > 1 or (beta, alpha, left.dtype) != (1, 1, torch.float32):
        return NotImplemented
    return left @ right + bias


def _tanh(x: Tensor) -> Any:
    # Near 0 this form has a large relative error, which only a hidden layer can ignore.
    is_hidden = x.dtype == torch.float32 and x.ndim > 1 and x.shape[-1] >= 32
    return 2 * (2 * x).sigmoid() - 1 if is_hidden else NotImplemented


def _norms(tensors: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    """Inductor would leave its compiled code for this operation."""
    return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]


_aten = torch.ops.aten
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    _aten.mm.default: _product,
    _aten.addmm.default: _product_plus,
    _aten.tanh.default: _tanh,
    _aten._foreach_norm.Scalar: _norms,
}
