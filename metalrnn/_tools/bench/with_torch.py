"""Trials of torch.nn's modules and of ours. Both run the same code, apart from `convert`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from metalrnn._tools.bench.cases import Case, Floats, data
from metalrnn._tools.bench.runner import PreparedCall

# Runs a module on x from a state, and returns y and the last state.
Forward = Callable[[nn.Module, Any, Any], tuple[Any, Any]]

_PLACES = {"cpu": "cpu", "emulator": "cpu", "emulator-direct": "cpu", "cuda": "cuda"}
_PLACES |= {"metal": "mps", "metal-direct": "mps"}


def module(case: Case, device: str, training: bool, ours: bool = False) -> PreparedCall:
    return _finished(_recurrent(case, device, training, ours), device, training)


def our_module_recomputing(case: Case, device: str, training: bool) -> PreparedCall:
    prepared = _recurrent(case, device, training, ours=True, recompute=True)
    return _finished(prepared, device, training)


def with_forward(
    case: Case,
    device: str,
    training: bool,
    prepare: Callable[[nn.Module], nn.Module],
    forward: Forward,
) -> PreparedCall:
    """`prepare` is given torch's module for the case, and gives the one that `forward` runs."""
    prepared = _recurrent(case, device, training, False, forward, prepare=prepare)
    return _finished(prepared, device, training)


def module_in_int8(case: Case, device: str, training: bool) -> PreparedCall:
    """Dynamic quantisation, which rounds the activations to eight bits as well."""
    given, quantise = data(case), torch.ao.quantization.quantize_dynamic
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        rnn = quantise(nn.Sequential(_network(case).eval()))[0]  # type: ignore[no-untyped-call]
    x, h0, c0 = map(torch.from_numpy, (given.x, *given.state))

    def results(returned: Any) -> dict[str, Floats]:
        y, (h, c) = returned
        return _on_host({"y": y, "h": h, "c": c})

    return _finished(PreparedCall(lambda: rnn(x, (h0, c0)), results), device, training)


def module_without_tf32(case: Case, device: str, training: bool) -> PreparedCall:
    return _finished(_recurrent(case, device, training, ours=False), device, training, tf32=False)


def module_replayed(case: Case, device: str, training: bool, ours: bool = False) -> PreparedCall:
    """The call as a CUDA graph: its kernels without the host's share."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream), _settings(training, tf32=True):
        eager = _recurrent(case, device, training, ours)
        for _ in range(3):  # compiling and first allocations cannot be captured
            eager.call()
        with torch.cuda.graph(graph, stream=stream):
            returned = eager.call()

    def replay() -> Any:
        graph.replay()
        return returned

    # The graph holds bare addresses, so `eager` has to keep its tensors alive.
    return _finished(PreparedCall(replay, lambda result: eager.results(result)), device, training)


def rollout(case: Case, device: str, training: bool, ours: bool = False) -> PreparedCall:
    resets = torch.from_numpy(data(case).resets).to(_PLACES[device])

    def at_once(lstm: nn.Module, x: Tensor, state: Any) -> Any:
        return lstm(x, state, resets=resets)

    def step_by_step(lstm: nn.Module, x: Tensor, state: Any) -> Any:
        outputs = []
        for step, keep in zip(x.split(1), (~resets)[..., None].float(), strict=True):
            y, state = lstm(step, (state[0] * keep, state[1] * keep))
            outputs.append(y)
        return torch.cat(outputs), state

    prepared = _recurrent(case, device, training, ours, at_once if ours else step_by_step)
    return _finished(prepared, device, training)


def cell(case: Case, device: str, training: bool, ours: bool = False) -> PreparedCall:
    given, place = data(case), _PLACES[device]
    step = nn.LSTMCell(case.I, case.H, device=place)
    step.load_state_dict({k[: -len("_l0")]: torch.from_numpy(w) for k, w in given.weights.items()})
    step = _converted(step) if ours else step
    x, h0, c0 = (torch.from_numpy(array[0]).to(place) for array in (given.x, *given.state))

    def results(state: Any) -> dict[str, Floats]:
        return _on_host({"y": state[0], "h": state[0], "c": state[1]})

    return _finished(PreparedCall(lambda: step(x, (h0, c0)), results), device, training)


def classifier(case: Case, device: str, training: bool, ours: bool = False) -> PreparedCall:
    """One Adam step of the model in examples/classifier.py."""
    torch.manual_seed(0)
    vocabulary, classes, place = 32, 4, _PLACES[device]
    embedding = nn.Embedding(vocabulary, case.I)
    lstm = nn.LSTM(case.I, case.H, batch_first=True, bidirectional=True)
    head = nn.Linear(2 * case.H, classes)
    model = nn.ModuleList([embedding, _converted(lstm) if ours else lstm, head]).to(place)
    optimiser = torch.optim.Adam(model.parameters())
    tokens = torch.randint(vocabulary, (case.B, case.T)).to(place)
    labels = torch.randint(classes, (case.B,)).to(place)

    def step() -> Tensor:
        optimiser.zero_grad()
        y, _ = lstm(embedding(tokens))
        loss = nn.functional.cross_entropy(head(y.amax(dim=1)), labels)
        loss.backward()
        optimiser.step()
        return loss

    def results(loss: Tensor) -> dict[str, Floats]:
        return _on_host({"loss": loss} | {name: p.grad for name, p in model.named_parameters()})

    return _finished(PreparedCall(step, results), device, training)


def matmul(case: Case, device: str, training: bool) -> PreparedCall:
    given, place = data(case), _PLACES[device]
    a = torch.from_numpy(given.x.reshape(-1, case.I)).to(place)
    b = torch.from_numpy(given.weights["weight_ih_l0"].T.copy()).to(place)
    prepared = PreparedCall(lambda: a @ b, lambda product: _on_host({"y": product}))
    return _finished(prepared, device, training)  # torch's default for products is full float32


our_module = functools.partial(module, ours=True)
our_module_replayed = functools.partial(module_replayed, ours=True)
our_rollout = functools.partial(rollout, ours=True)
our_cell = functools.partial(cell, ours=True)
our_classifier = functools.partial(classifier, ours=True)


def _recurrent(
    case: Case,
    device: str,
    training: bool,
    ours: bool,
    forward: Forward = nn.Module.__call__,
    recompute: bool = False,
    prepare: Callable[[nn.Module], nn.Module] = lambda rnn: rnn,
) -> PreparedCall:
    given, lengths, place = data(case), case.lengths(), _PLACES[device]

    def sequence(array: Floats) -> Any:
        dense = torch.from_numpy(array).to(place)
        return dense if lengths is None else pack_padded_sequence(dense, torch.from_numpy(lengths))

    def rows(values: Any) -> Any:
        return values if lengths is None else values.data

    def padded(values: Tensor) -> Tensor:
        if lengths is None:
            return values
        return pad_packed_sequence(PackedSequence(values, x.batch_sizes))[0]

    rnn = prepare(_network(case)).to(place).train(training)
    rnn = _converted(rnn, recompute) if ours else rnn
    x, grad_y = sequence(given.x), rows(sequence(given.grad_y))
    states = tuple(torch.from_numpy(array).to(place) for array in given.state)
    state = states if len(states) > 1 else states[0]
    wanted = {"x": rows(x).requires_grad_(training), **dict(rnn.named_parameters())}
    sources = list(wanted.values())

    def train() -> Any:
        y, _ = forward(rnn, x, state)
        return y, torch.autograd.grad(rows(y), sources, grad_y)

    def results(returned: Any) -> dict[str, Floats]:
        y, rest = returned
        if training:
            named = dict(zip(wanted, rest, strict=True)) | {"x": padded(rest[0])}
        else:
            named = {"h": rest[0], "c": rest[1]} if len(states) > 1 else {"h": rest}
        return _on_host({"y": padded(rows(y)), **named})

    return PreparedCall(train if training else functools.partial(forward, rnn, x, state), results)


def _network(case: Case) -> nn.Module:
    warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
    options: dict[str, Any] = {"proj_size": case.proj_size} if case.proj_size else {}
    kind: Callable[..., nn.Module] = getattr(nn, case.cell.upper())
    rnn = kind(case.I, case.H, case.layers, bidirectional=case.directions == 2, **options)
    rnn.to(getattr(torch, case.dtype))
    rnn.load_state_dict({name: torch.from_numpy(w) for name, w in data(case).weights.items()})
    return rnn


def _converted(rnn: Any, recompute: bool = False) -> Any:
    import metalrnn.torch as mt  # here, so that torch's own process holds nothing of ours

    return mt.convert(rnn, recompute=recompute)


def _on_host(tensors: dict[str, Any]) -> dict[str, Floats]:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def _finished(
    prepared: PreparedCall, device: str, training: bool, tf32: bool = True
) -> PreparedCall:
    """Add the settings, and on a GPU the wait for it."""
    prepared = prepared._replace(settings=functools.partial(_settings, training, tf32))
    if _PLACES[device] == "cpu":
        return prepared
    call, synchronize = prepared.call, getattr(torch, _PLACES[device]).synchronize

    def call_and_wait() -> Any:
        result = call()
        synchronize()
        return result

    prepared = prepared._replace(call=call_and_wait)
    return prepared._replace(peak_bytes=_cuda_peak_bytes) if device == "cuda" else prepared


@contextlib.contextmanager
def _settings(training: bool, tf32: bool) -> Iterator[None]:
    torch.backends.cudnn.allow_tf32 = tf32  # on by default
    with torch.set_grad_enabled(training):
        yield


def _cuda_peak_bytes(call: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
