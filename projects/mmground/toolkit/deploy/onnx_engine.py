"""A stage on ONNX Runtime."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import islice

import torch
from torch import Tensor, nn

from mmground.compat import allocator
from mmground.models.features import joined
from mmground.toolkit.deploy.sessions import Session, session_options
from mmground.toolkit.deploy.stage_calls import Inputs, StageCall, split_rows
from mmground.utils.threads import side_by_side

_PER_TOKEN = ("features", "ids", "is_token", "is_word", "extra_")
_VALUES_AT_ONCE = 300_000  # of the pixels or maps of one run; more only spill out of the CPU's caches


def _session(model: bytes, threads: int) -> Session:
    options = session_options()
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = not allocator.is_tuned  # one heap then serves torch and every session
    options.enable_cpu_mem_arena |= threads < torch.get_num_threads()  # glibc keeps no large blocks for other threads
    return Session(model, options)


def embedding_tables(call: StageCall) -> dict[str, Tensor]:
    """A text encoder's tables, by their names in a traced graph. Sessions read them in place, as they are large."""
    modules = call.stages.model.named_modules(prefix="model")
    tables = {f"{name}.weight": module.weight.detach() for name, module in modules if isinstance(module, nn.Embedding)}
    return tables if call.name == "text" else {}


class RuntimeEngine:
    """Runs a batch in small parts: side by side with a thread each, and what is left over on all threads.

    A stage that scales whole tensors as it runs gets one sample at a time, without padding, so that no result
    depends on the rest of its batch.
    """

    def __init__(self, model: bytes, call: StageCall) -> None:
        self.threads = torch.get_num_threads()
        self.wide = _session(model, self.threads)
        self.splits = call.name != "text"  # a text encoder's time goes into reading its weights
        self.narrow = cache(partial(_session, model, 1))  # a second copy of the weights, so only when it is needed
        self.tables = embedding_tables(call)
        self.takes_one_row = "one_row" in self.wide.metadata
        self.token_axes = _token_axes(call) if self.takes_one_row and call.name == "head" else None

    def __call__(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return self.each([inputs])[0] if self.splits else self.wide({**self.tables, **inputs})

    def each(self, batches: Sequence[Inputs]) -> list[tuple[Tensor, ...]]:
        """The outputs of several batches, whose parts share the threads."""
        groups = [list(split_rows(inputs, self._rows_at_once(inputs))) for inputs in batches]
        parts = [part for group in groups for part in group]
        shared = len(parts) - len(parts) % self.threads if self.threads > 1 else 0
        results = side_by_side(partial(self._run, self.narrow()), parts[:shared]) if shared else []
        remaining = iter(results + [self._run(self.wide, part) for part in parts[shared:]])
        outputs = (list(islice(remaining, len(group))) for group in groups)
        return [runs[0] if len(runs) == 1 else tuple(map(joined, zip(*runs, strict=True))) for runs in outputs]

    def _rows_at_once(self, inputs: Inputs) -> int:
        if self.takes_one_row:
            return 1
        values = sum(value[0].numel() for value in inputs.values() if value.dim() == 4)
        rows = len(inputs["index"] if "index" in inputs else inputs["pixels"])
        share = rows if rows < self.threads else -(-rows // self.threads)
        if "index" in inputs and inputs["is_class"].all():  # they share most of the work on their image
            return share
        return max(1, min(_VALUES_AT_ONCE // values, share))

    def _run(self, session: Session, part: Inputs) -> tuple[Tensor, ...]:
        if self.token_axes is None:
            return session(part)
        length, padded = int(part["is_token"].sum()), part["is_token"].shape[1]
        outputs = list(session(_cut(part, length)))
        for number, axis in self.token_axes:
            outputs[number] = _insert_zeros(outputs[number], axis, length, padded - length)
        return tuple(outputs)


def _cut(inputs: Inputs, length: int) -> Inputs:
    return {name: value[:, :length] if name.startswith(_PER_TOKEN) else value for name, value in inputs.items()}


def _token_axes(call: StageCall) -> list[tuple[int, int]]:
    """Each (output, axis) that grows with the text. It starts with the tokens, and may have more entries after them."""
    inputs = call.example()
    pairs = zip(call(inputs), call(_cut(inputs, -1)), strict=True)
    return [
        (number, axis)
        for number, (whole, cut) in enumerate(pairs)
        for axis in range(whole.dim())
        if whole.shape[axis] != cut.shape[axis]
    ]


def _insert_zeros(values: Tensor, axis: int, position: int, count: int) -> Tensor:
    before, after = values.tensor_split([position], axis)
    zeros = values.new_zeros((*values.shape[:axis], count, *values.shape[axis + 1 :]))
    return torch.cat([before, zeros, after], axis)
