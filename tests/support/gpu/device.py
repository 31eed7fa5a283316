"""Tensors that report `cuda:0`, and the parts of `torch.cuda` that a run asks."""

import copy
from types import SimpleNamespace

import torch
import torch._dynamo  # it would look for CUDA's compiler if it were imported later
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from support.gpu import rules
from support.gpu.rules import aten, card


class DeviceTensor(torch.Tensor):
    """A shell on `cuda:0` around values that lie on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        rules.check_result(values)
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        shell = torch.Tensor._make_wrapper_subclass(cls, values.size(), device="cuda:0", **layout)
        shell._host = values
        return shell

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    # torch implements the following on a tensor's memory, of which a shell has none.

    def data_ptr(self):
        return self._host.data_ptr()

    def tolist(self):
        return self._host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("a tensor on cuda:0 cannot become an array; call .cpu() first")
        return self._host.numpy(force=True).copy()

    def __format__(self, spec):
        return format(self._host, spec)

    def __repr__(self):
        return f"DeviceTensor({self._host!r})"

    def __reduce_ex__(self, protocol):
        return self._host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        duplicate = DeviceTensor(copy.deepcopy(self._host, memo)).requires_grad_(self.requires_grad)
        duplicate._is_param = isinstance(self, torch.nn.Parameter)
        return duplicate


class _CatchArrivals(TorchDispatchMode):
    """Sees the operations that make a tensor on the device without taking one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    takes_device = any(tensor.is_cuda for tensor in rules.tensors_in(args, kwargs))
    gives_device = kwargs["device"].type == "cuda" if kwargs.get("device") else takes_device
    if not takes_device and not gives_device:
        return func(*args, **kwargs)
    rules.check_call(func, args, kwargs)
    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda shell: shell._host, (args, kwargs))
    if kwargs.get("device"):
        host_kwargs["device"] = torch.device("cpu")
    result = _compute(func, host_args, host_kwargs)
    if not gives_device or not func._schema.returns:
        return result
    return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, DeviceTensor, result))


def _compute(func, args, kwargs):
    """The CPU's result, with CUDA's ways in half precision."""
    kind = func.overloadpacket
    if kind in rules.PRODUCTS and (dtype := args[0].dtype) in (torch.float16, torch.bfloat16):  # summed in float32
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), result)
    if kind in (aten._softmax, aten._log_softmax):
        values, dim, to_float = args
        return func(values.float() if to_float else values, dim, False)
    if kind in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        gradient, output, dim, input_dtype = args
        return func(gradient, output, dim, gradient.dtype).to(input_dtype)
    return func(*args, **kwargs)


def _pin(tensor, device=None):
    card.pinned += 1
    return tensor.clone()


def _answer(value):
    return lambda *args, **kwargs: value


def plug_in():
    """From now on this process has one GPU. Call it before mmengine is imported, which asks only once."""
    cuda = torch.cuda
    cuda.is_available = cuda.is_bf16_supported = _answer(True)  # as on a real one, emulation counts
    cuda.is_current_stream_capturing = _answer(False)
    cuda.device_count, cuda.get_device_name = _answer(1), _answer("stand-in")
    cuda.current_device = cuda.max_memory_allocated = _answer(0)
    cuda.get_device_capability = lambda device=None: card.capability
    cuda.get_device_properties = lambda device=None: SimpleNamespace(
        name="stand-in", major=card.capability[0], minor=card.capability[1], total_memory=1 << 35
    )
    cuda._lazy_init = cuda.set_device = cuda.synchronize = cuda.empty_cache = _answer(None)
    cuda.get_rng_state = cuda.set_rng_state = _answer(None)
    cuda.manual_seed = cuda.manual_seed_all = cuda.reset_peak_memory_stats = _answer(None)
    torch.Tensor.pin_memory = _pin
    optimizer._foreach_supported_types.append(DeviceTensor)
    _foreach_utils._foreach_supported_types.append(DeviceTensor)
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device="cuda")` becomes a copy that we see
    torch.__future__.set_swap_module_params_on_conversion(True)  # a moved parameter stays the same object
    torch.autograd.set_multithreading_enabled(False)  # or the backward pass would get a thread for the device
    _CatchArrivals().__enter__()
