"""A second device, `sim`, that computes on the CPU and is as strict as CUDA.

Its tensors are plain `torch.Tensor`s of torch's PrivateUse1 backend whose storage points at host
memory. Each kernel checks devices, aliases that memory as CPU tensors and runs the CPU kernel.
Import it once, before the model is made; it cannot be undone, so use a process of its own.

    python tests/second_device.py train algo=ppo env=cartpole accelerator=sim run_dir=...

That prints the counts of the last rollout, update and evaluation. SIM_SITES=N adds the N lines that
copy and read most. There are no streams, no pinned memory and no timing here.
"""

import os
import struct
import sys
import tempfile
import types
import weakref
from collections import Counter
from contextlib import nullcontext
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME, aten, Tensor = "sim", torch.ops.aten, torch.Tensor
counts: Counter = Counter()
"""`kernel`, `h2d`, `d2h`, `item` (.item(), bool()), `shape` (nonzero, masks), `collective`."""
sites: Counter = Counter()


class Phase(NamedTuple):
    """What happened in one rollout, one update or one evaluation."""

    name: str
    counts: Counter
    sites: Counter

    @property
    def reads(self):
        """How often a GPU would have made the host wait."""
        return sum(self.counts[kind] for kind in ("d2h", "item", "shape"))


class _Stream:
    def __init__(self, *_, **__): ...
    def wait_stream(self, _): ...


_module = types.ModuleType("torch.sim")
vars(_module).update(
    is_available=lambda: True, is_initialized=lambda: True, current_device=lambda: 0,
    device_count=lambda: 1, _is_in_bad_fork=lambda: False, manual_seed_all=lambda _: None,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    synchronize=lambda *_: None, set_device=lambda _: None, device=lambda _: nullcontext(),
    Stream=_Stream, stream=lambda _: nullcontext(), current_stream=lambda *_: _Stream(),
)  # fmt: skip
_setup_privateuseone_for_python_backend(NAME, _module)
DEVICE, CPU = torch.device(NAME, 0), torch.device("cpu")
torch.autograd.set_multithreading_enabled(False)


def _apply(self, *args, plain=torch.nn.Module._apply, **kwargs):
    """As between CPU and CUDA, a Parameter stays the same object when its module moves."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(
        not torch._has_compatible_shallow_copy_type(torch.empty(0), torch.empty(0, device=DEVICE))
    )
    try:
        return plain(self, *args, **kwargs)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)


torch.nn.Module._apply = _apply
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_pointing_at = torch._C._construct_storage_from_data_pointer
_SET = aten.set_.source_Storage_storage_offset


def _count(kind, size=0):
    counts[kind] += 1
    if size:
        counts[f"{kind}_bytes"] += size
    frame = sys._getframe()
    while frame and not _is_own(frame.f_code.co_filename):
        frame = frame.f_back
    if frame:
        sites[kind, f"{frame.f_code.co_filename.rpartition('/voltrl/')[2]}:{frame.f_lineno}"] += 1


def _is_own(file):
    """Whether a source file is voltrl's or the user's, and not one that copies on their behalf."""
    library = file.startswith((sys.prefix, sys.base_prefix, "<")) and "/voltrl/" not in file
    return not (library or file.endswith(("/second_device.py", "/utils/devices.py")))


def _here(x):
    """Whether `x` is a tensor on the device. This avoids the slow `x.device.type`."""
    return isinstance(x, Tensor) and not (x.is_cpu or x.is_meta or x.is_cuda)


def _host(x):
    """A CPU tensor on the same memory."""
    if isinstance(x, list | tuple):
        return [_host(each) for each in x]
    if not _here(x):
        return x
    storage = x.untyped_storage()
    alias = _pointing_at(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=x.dtype).set_(alias, x.storage_offset(), x.shape, x.stride())


def _adopt(x, into=None):
    """A device tensor that owns a CPU tensor's memory."""
    if isinstance(x, list | tuple):
        return type(x)(_adopt(each) for each in x)
    if not isinstance(x, Tensor):
        return x
    owner = x.untyped_storage()
    storage = _pointing_at(owner.data_ptr(), DEVICE, owner.nbytes())
    storage.owner = owner
    into = torch._C._acc.create_empty_tensor((0,), x.dtype) if into is None else into
    _SET.redispatch(_CPU_KEY, into, storage, x.storage_offset(), x.shape, x.stride())
    return into


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, x):
        return isinstance(x, torch._C.Generator)


class _DeviceGenerator(torch._C.Generator):
    """A generator whose state, like CUDA's, is a seed and an offset, which the CPU's refuses."""

    device, _seed, _offset = DEVICE, 0, 0

    known: ClassVar = weakref.WeakValueDictionary()
    """A kernel is handed another Python object for the same generator."""

    def __init__(self):
        self.known[self._cdata] = self

    def manual_seed(self, seed):
        self._seed, self._offset = seed % 2**64, 0
        return self

    def get_state(self):
        return torch.tensor(list(struct.pack("QQ", self._seed, self._offset)), dtype=torch.uint8)

    def set_state(self, state):
        if state.numel() != 16:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = struct.unpack("QQ", state.numpy().tobytes())
        return self

    def next(self):
        self._offset += 4
        return torch._C.Generator().manual_seed(hash((self._seed, self._offset)))


class Generator(metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        on_device = torch.device(device).type == NAME
        return _DeviceGenerator() if on_device else torch._C.Generator(device)


torch.Generator, _default_generator = Generator, _DeviceGenerator()

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SHAPE_FROM_DATA = {"nonzero", "_unique2", "_unique", "unique_dim", "masked_select", "bincount"}
_TO_PYTHON = {"_local_scalar_dense", "equal"}
# CUDA takes a 0-dimensional CPU tensor as a number only in these and in pointwise operations.
_TAKE_SCALARS = _INDEXING | {"fill_", "masked_fill_", "index_fill_", "where"}


def _flat(values):
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


def _kernel(op):
    name, schema = op._schema.name[6:], op._schema
    written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    names = [a.name for a in schema.arguments]
    tensors = [a.name for a in schema.arguments if isinstance(a.type, torch.TensorType)]
    scalars_ok = torch.Tag.pointwise in op.tags or name in _TAKE_SCALARS
    seeded = torch.Tag.nondeterministic_seeded in op.tags and "generator" in names

    def run(*args, **kwargs):
        given = dict(zip(names, args, strict=False)) | kwargs
        for key, value in given.items():
            for x in _flat([value]):
                if not isinstance(x, Tensor):
                    continue
                if key == "indices" and name in _INDEXING:
                    if not _here(args[0]) and _here(x):
                        raise RuntimeError(
                            "indices should be either on cpu or on the same device as the indexed "
                            "tensor (cpu)"
                        )
                    if not _here(x):
                        _count("h2d", x.nbytes)
                    elif x.dtype == torch.bool:
                        _count("shape")
                elif not _here(x) and (x.ndim or key in written or not scalars_ok):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two "
                        f"devices, sim:0 and cpu! (argument {key} of {name})"
                    )
        if name in ("_fused_adam_", "_fused_adamw_"):
            _require_same_strides(*args[:4])
        if seeded:
            generator = _DeviceGenerator.known.get(
                (given.get("generator") or _default_generator)._cdata
            )
            if generator is None:
                raise RuntimeError("Expected a 'sim' device type for generator but found 'cpu'")
            kwargs["generator"] = generator.next()
        counts["kernel"] += 1
        if name in _SHAPE_FROM_DATA or name in _TO_PYTHON:
            _count("item" if name in _TO_PYTHON else "shape")
        if "device" in kwargs:
            kwargs["device"] = CPU
        host = {key: _host(value) for key, value in kwargs.items()}
        outs = [key for key in kwargs if key in written and isinstance(kwargs[key], Tensor)]
        host |= {
            key: torch.empty(0, dtype=host[key].dtype) for key in outs if not host[key].numel()
        }
        # Numbers that torch had wrapped in tensors arrive as numbers again.
        unwrapped = any(isinstance(given.get(key), int | float) for key in tensors)
        call = op.overloadpacket if unwrapped else op
        result = call(*(_host(x) if isinstance(x, Tensor | list) else x for x in args), **host)
        for key in outs:
            if host[key].shape != kwargs[key].shape:
                _adopt(host[key], into=kwargs[key])
        if written and schema.returns and schema.returns[0].alias_info:
            returned = tuple(given[key] for key in names if key in written)
            return returned[0] if len(schema.returns) == 1 else returned
        return _adopt(result)

    return run


def _require_same_strides(*lists):
    for tensors in zip(*lists, strict=True):
        if (
            len(
                {
                    tuple(s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1)
                    for x in tensors
                }
            )
            > 1
        ):
            raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same layout")


def _copy(self, source, non_blocking=False):
    if _here(self) == _here(source):
        counts["kernel"] += 1
    elif self.numel():
        _count("h2d" if _here(self) else "d2h", source.nbytes)
    _host(self).copy_(_host(source))
    return self


def _to_copy(self, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    """Replaces torch's own kernel, which would ask for pinned memory."""
    stays = device is None or device.type == NAME
    if stays and _here(self):
        counts["kernel"] += 1
    elif self.numel():
        _count("h2d" if stays else "d2h", self.nbytes)
    copy = aten._to_copy(_host(self), dtype=dtype, memory_format=memory_format)
    return _adopt(copy) if stays else copy


def _resize(self, size, memory_format=None):
    bigger = torch.empty(size, dtype=self.dtype)
    kept = min(self.numel(), bigger.numel())
    bigger.view(-1)[:kept] = _host(self).reshape(-1)[:kept]
    return self if list(self.shape) == list(size) else _adopt(bigger, into=self)


def _lstm_cell(x, hx, w_ih, w_hh, b_ih=None, b_hh=None):
    gates = aten.linear(x, w_ih, b_ih) + aten.linear(hx[0], w_hh, b_hh)
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * hx[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(x, hx, w_ih, w_hh, b_ih=None, b_hh=None):
    new, old = aten.linear(x, w_ih, b_ih).chunk(3, 1), aten.linear(hx, w_hh, b_hh).chunk(3, 1)
    r, z = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    return torch.lerp((new[2] + r * old[2]).tanh(), hx, z)


def _autocast(op, low):
    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

    def cast(x):
        if isinstance(x, list):
            return [cast(each) for each in x]
        eligible = _here(x) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype(NAME) if low else torch.float32) if eligible else x

    def run(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(key):
            return op(*map(cast, args), **kwargs)

    return run


def _op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _register():
    library, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    own = {
        "copy_": _copy,
        "_to_copy": _to_copy,
        "resize_": _resize,
        "record_stream": lambda *_: None,
    }
    for name, kernel in own.items():
        library.impl(name, kernel, "PrivateUse1")
    whole = ("convolution", "convolution_backward", "native_layer_norm", "arange", "arange.start")
    whole += ("arange.start_step", "eye", "eye.m")
    for full in torch._C._dispatch_get_all_op_names():
        name = full[6:]
        if not full.startswith("aten::") or name in own or has(full, "CompositeImplicitAutograd"):
            continue
        if has(full, "CPU") or name in whole:
            op = _op(name)
            if op.is_view or name.startswith(("set_", "is_set_to")):
                kernel = lambda *a, _op=op, **k: _op.redispatch(_CPU_KEY, *a, **k)  # noqa: E731
            else:
                kernel = _kernel(op)
            library.impl(name, kernel, "PrivateUse1")
    library.impl("lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    library.impl("gru_cell", _gru_cell, "AutogradPrivateUse1")
    # From CUDA's lists in torch's amp documentation.
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ["linear", "conv2d", "matmul", "mm", "mv", "bmm", "addmm", "lstm_cell", "gru_cell"]:
        library.impl(name, _autocast(_op(name), True), "AutocastPrivateUse1")
    exact = ["layer_norm", "group_norm", "exp", "expm1", "log", "rsqrt", "reciprocal", "softplus"]
    exact += ["pow.Tensor_Scalar", "cdist", "huber_loss", "softmax.int", "log_softmax.int"]
    for name in exact:
        library.impl(name, _autocast(_op(name), False), "AutocastPrivateUse1")
    return library, others


_libraries = _register()


def _reduce(self, protocol, plain=Tensor.__reduce_ex__):
    """torch.save gets CPU tensors, as a CUDA checkpoint read with map_location gives."""
    if not _here(self):
        return plain(self, protocol)
    saving = sys._getframe(1).f_code.co_filename.endswith("serialization.py")
    if saving:
        return plain(self.detach().cpu(), protocol)
    _count("device_tensor_pickled", self.nbytes)
    return Tensor.to, (self.detach().cpu(), NAME)


def _deepcopy(self, memo, plain=Tensor.__deepcopy__):
    if not _here(self):
        return plain(self, memo)
    return self.detach().clone().requires_grad_(self.requires_grad)


Tensor.__reduce_ex__, Tensor.__deepcopy__ = _reduce, _deepcopy


class _Done(dist._Work if hasattr(dist, "_Work") else dist.Work):
    def __init__(self, result):
        super().__init__()
        self._result, self._future = result, torch.futures.Future()
        self._future.set_result(result)

    def wait(self, timeout=None):
        return True

    def get_future(self):
        return self._future

    def result(self):
        return self._result


class _LikeNCCL(dist.ProcessGroup):
    """Gloo, but it takes only dense tensors of the device."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self._works = dist.ProcessGroupGloo(store, rank, size, timeout), []

    def getBackendName(self):
        return "simccl"

    @property
    def _device_types(self):
        return [DEVICE]

    def _run(self, name, result, *lists, opts):
        for x in _flat(_flat(lists)):
            if not _here(x):
                raise RuntimeError("No backend type associated with device type cpu")
            if not (x.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(x)):
                raise ValueError("Tensors must be non-overlapping and dense")
        _count("collective")
        getattr(self._gloo, name)(*map(_host, lists), *[opts] * (opts is not None)).wait()
        self._works = [*self._works[-63:], _Done(result)]
        return self._works[-1]

    def allreduce(self, tensors, opts=None):
        if opts is None or opts.reduceOp != dist.ReduceOp.AVG:
            return self._run("allreduce", tensors, tensors, opts=opts)
        # NCCL averages integers too, which gloo cannot.
        work = self._run("allreduce", tensors, tensors, opts=None)
        for x in map(_host, tensors):
            x.copy_(x / self.size())
        return work

    def broadcast(self, tensors, opts=None):
        return self._run("broadcast", tensors, tensors, opts=opts)

    def allgather(self, outputs, tensors, opts=None):
        return self._run("allgather", outputs[0], outputs, tensors, opts=None)

    def barrier(self, opts=None):
        return self._gloo.barrier()


dist.Backend.register_backend("simccl", _LikeNCCL, devices=[NAME])


def trainer_arguments(devices=1, precision="32-true"):
    """The Trainer's accelerator, strategy, devices, precision and plugins for this device."""
    from lightning.pytorch.accelerators import Accelerator, CPUAccelerator
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
    from torch.nn.parallel import DistributedDataParallel

    class SimAccelerator(Accelerator):
        setup_device = teardown = lambda *_: None
        parse_devices = staticmethod(CPUAccelerator.parse_devices)
        get_parallel_devices = staticmethod(lambda devices: [DEVICE] * devices)
        auto_device_count = staticmethod(lambda: 1)
        is_available = staticmethod(lambda: True)
        name = staticmethod(lambda: NAME)

    class SimDDP(DDPStrategy):
        def _setup_model(self, model):
            return DistributedDataParallel(model, device_ids=[0], **self._ddp_kwargs)

        def setup_distributed(self):
            self.set_world_ranks()
            where = self.cluster_environment
            address = f"file://{tempfile.gettempdir()}/simccl-{where.main_port}"
            if not dist.is_initialized():
                dist.init_process_group(
                    "simccl", address, rank=self.global_rank, world_size=self.world_size
                )

    return {
        "accelerator": SimAccelerator(),
        "strategy": SimDDP() if devices > 1 else SingleDeviceStrategy(DEVICE),
        "devices": devices,
        "precision": "32-true" if precision == "32-true" else None,
        "plugins": [] if precision == "32-true" else [MixedPrecision(precision, NAME)],
    }


def install_in_voltrl():
    """Let `voltrl train` take accelerator=sim. Gives the list that its `Phase`s are added to."""
    from lightning.pytorch import Callback, Trainer

    from voltrl.runs import trainer as module

    phases = []

    class Counts(Callback):
        def _cut(self, name):
            phases.append(Phase(name, Counter(counts), Counter(sites)))
            counts.clear()
            sites.clear()

        def on_train_epoch_start(self, *_):
            self._cut("other")

        def on_train_batch_start(self, *_):
            self._cut("collect")

        def on_train_batch_end(self, *_):
            self._cut("learn")

        def on_validation_batch_start(self, *_):
            self._cut("evaluate")

    class AfterSaving(Callback):
        def on_validation_start(self, *_):
            counts.clear()
            sites.clear()

        on_train_batch_end = on_validation_start

    def make(**given):
        if given["accelerator"] == NAME:
            own = trainer_arguments(given["devices"], given["precision"])
            own["plugins"] += given["plugins"]
            # A checkpoint has to come to the host, and is not counted.
            given |= own | {"callbacks": [Counts(), *given["callbacks"], AfterSaving()]}
        return Trainer(**given)

    module.Trainer = make
    return phases


def draw_as_the_cpu_does():
    """Give the device's generators the CPU's streams, so that whole runs can be compared."""

    def manual_seed(self, seed, own=_DeviceGenerator.manual_seed):
        self.stream = torch._C.Generator().manual_seed(seed)
        return own(self, seed)

    _DeviceGenerator.manual_seed, _DeviceGenerator.next = manual_seed, lambda self: self.stream
    _default_generator.stream = torch.default_generator


if __name__ == "__main__":
    from voltrl.cli import main

    counted = install_in_voltrl()
    main(sys.argv[1:])
    for phase in {each.name: each for each in counted if each.name != "other"}.values():
        print(f"[{phase.name}]", *(f"{key}={n}" for key, n in sorted(phase.counts.items())))
        for (kind, site), count in phase.sites.most_common(int(os.environ.get("SIM_SITES", 0))):
            print(f"    {count} {kind} at {site}")
