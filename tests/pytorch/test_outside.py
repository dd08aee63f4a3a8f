"""Checks that others wrote: PyTorch's module samples and error inputs, and ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn
from torch.utils._pytree import tree_map_only

import metalrnn.torch as mt
from tests.pytorch.support import (
    CELLS,
    LAYERS,
    Draw,
    assert_tensors_close,
    compare,
    floats,
    of_one_vector,
)

# Importing PyTorch's test helpers would freeze `torch.backends`' flags for the whole process.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_modules import ModuleErrorEnum, module_db

pytorch_modules = pytest.mark.parametrize(
    "info",
    [info for info in module_db if info.module_cls in LAYERS + CELLS],
    ids=lambda info: info.module_cls.__name__,
)
SETTINGS = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}


def construct(kind, sample):
    return kind(*sample.constructor_input.args, **sample.constructor_input.kwargs)


@pytorch_modules
def test_pytorchs_samples(info, target):
    samples = info.module_inputs_func(info, with_packed_sequence=True, **SETTINGS)
    assert samples
    for sample in samples:

        def use(module, draw, given=sample.forward_input):
            def leaf(tensor):
                return draw.leaf(tensor) if tensor.is_floating_point() else tensor

            return module(*tree_map_only(torch.Tensor, leaf, given.args), **given.kwargs)

        compare(construct(info.module_cls, sample), use, target)


@pytorch_modules
@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_pytorchs_samples_pass_its_gradient_checks(info, check):
    settings = SETTINGS | {"dtype": torch.float64, "requires_grad": True}
    for sample in info.module_inputs_func(info, **settings):
        module = construct(getattr(mt, info.module_cls.__name__), sample).double()
        example = sample.forward_input.args, sample.forward_input.kwargs

        def call(module, *tensors, example=example):
            remaining = iter(tensors)
            args, kwargs = tree_map_only(torch.Tensor, lambda _: next(remaining), example)
            return module(*args, **kwargs)

        function, vector = of_one_vector(module, floats(example), call)
        assert check(function, vector, fast_mode=True, check_batched_grad=True)


@pytorch_modules
def test_pytorchs_reference_for_unbatched_input(info):
    for sample in info.module_inputs_func(info, **SETTINGS):
        module = construct(getattr(mt, info.module_cls.__name__), sample)
        args = sample.forward_input.args
        assert_tensors_close(module(*args), sample.reference_fn(module, *args))


@pytorch_modules
def test_pytorchs_error_inputs(info):
    cases = info.module_error_inputs_func(info, **SETTINGS)
    assert cases
    for case in cases:
        kind, sample = getattr(mt, info.module_cls.__name__), case.module_error_input
        raises = pytest.raises(case.error_type, match=case.error_regex)
        if case.error_on == ModuleErrorEnum.CONSTRUCTION_ERROR:
            with raises:
                construct(kind, sample)
        else:
            module = construct(kind, sample)
            with raises:
                module(*sample.forward_input.args, **sample.forward_input.kwargs)


def onnx_runtime(module, x, state, lengths):
    """y and the final state of a bidirectional layer, from ONNX Runtime's operator."""
    is_lstm = isinstance(module, nn.LSTM)
    operator = type(module).__name__
    order = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}[operator]  # i, o, f, g; z, r, n

    def stacked(name):
        pair = [getattr(module, f"{name}_l0{suffix}") for suffix in ("", "_reverse")]
        return torch.stack([w.unflatten(0, (len(order), -1))[order].flatten(0, 1) for w in pair])

    biases = torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1)
    tensors = [x, stacked("weight_ih"), stacked("weight_hh"), biases, lengths.int()]
    tensors += state if is_lstm else [state]
    feed = {f"input{n}": tensor.detach().cpu().numpy() for n, tensor in enumerate(tensors)}
    outputs = ["y", "h", "c"] if is_lstm else ["y", "h"]
    options = {"hidden_size": module.hidden_size, "direction": "bidirectional"}
    options |= {"linear_before_reset": 1} if operator == "GRU" else {}
    graph = helper.make_graph(
        [helper.make_node(operator, list(feed), outputs, **options)],
        "layer",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feed.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    y, *final = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    return [torch.from_numpy(a) for a in (np.concatenate([y[:, 0], y[:, 1]], -1), *final)]


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("T", "B", "I", "H"), [(7, 5, 4, 6), (12, 9, 19, 35)])
def test_ragged_lengths_match_onnx_runtime(kind, T, B, I, H, target):
    module, draw = target.convert(kind(I, H, bidirectional=True)), Draw(home=target.home)
    x, state, lengths = draw(T, B, I), draw.state(module, B), torch.randint(1, T + 1, (B,))
    assert_tensors_close(module(x, state, lengths=lengths), onnx_runtime(module, x, state, lengths))
