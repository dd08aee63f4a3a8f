"""What is particular to CUDA tensors. The other files run on them too, through `target`."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import metalrnn as mr
import metalrnn.torch as mt
from tests.pytorch.support import B, H, I, T, assert_tensors_close, floats


def both_passes(module, x, **keywords):
    results = floats(module(x, **keywords))
    loss = sum(result.square().sum() for result in results)
    return [result.detach() for result in results], torch.autograd.grad(
        loss, [*module.parameters()]
    )


def twins(module, gpu):
    """Ours on the GPU, and the same weights on our CPU kernels."""
    on_gpu = type(module)(I, H, module.num_layers, bidirectional=module.bidirectional).to(gpu)
    on_gpu.load_state_dict(module.state_dict())
    return mt.convert(on_gpu), mt.convert(module)


def test_work_is_ordered_on_the_current_stream(gpu):
    lstm, on_cpu = twins(nn.LSTM(I, H, 2), gpu)
    values = torch.randn(T, B, I)
    source, x = values.to(gpu), torch.zeros(T, B, I, device=gpu)
    both_passes(lstm, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would see the zeros
        x.copy_(source)
        got = both_passes(lstm, x)
    stream.synchronize()
    assert_tensors_close(got, both_passes(on_cpu, values))


def test_chains_of_steps_on_two_streams_and_in_a_graph_give_the_same_bits(gpu):
    lstm, inputs = mt.LSTM(I, 300, device=gpu), torch.randn(2, 45, B, I, device=gpu)
    with mr.profile() as profile:
        want = [floats(both_passes(lstm, x)) for x in inputs]
    assert sum("_spread" in name for _, name in profile.kernels) == 2
    torch.cuda.synchronize()
    got = []
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # so that the streams' chains run at the same time
            got += floats(both_passes(lstm, x))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got += floats(both_passes(lstm, inputs[0]))
    graph.replay()
    assert all(torch.equal(a, b) for a, b in zip(got, want[0] + want[1] + want[0], strict=True))


def test_a_warm_call_neither_waits_nor_reads_back_nor_keeps_memory(gpu):
    lstm, x = mt.LSTM(I, H, 2, dropout=0.5, device=gpu), torch.randn(T, B, I, device=gpu)
    both_passes(lstm, x, lengths=[2, 5, 3])
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with mr.profile() as profile:
            both_passes(lstm, x, lengths=[2, 5, 3])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert profile.launches and not profile.readbacks
    assert torch.cuda.memory_allocated() == before
    del lstm
    assert torch.cuda.memory_allocated() < before


@pytest.mark.parametrize("form", ["dense", "packed", "host lengths", "gpu lengths"])
def test_a_cuda_graph_replays_with_new_input_and_weights(form, gpu):
    def step(module, x):
        if form == "packed":
            return both_passes(module, nn.utils.rnn.PackedSequence(x.flatten(0, 1)[:10], sizes))
        if form == "dense":
            return both_passes(module, x)
        return both_passes(module, x, lengths=on_gpu if x.is_cuda and "gpu" in form else lengths)

    lengths = torch.tensor([5, 3, 2])
    on_gpu, sizes = lengths.to(gpu), pack_padded_sequence(torch.ones(T, B), lengths).batch_sizes
    gru, on_cpu = twins(nn.GRU(I, H, 2, bidirectional=True), gpu)
    x, graph = torch.randn(T, B, I, device=gpu), torch.cuda.CUDAGraph()
    step(gru, x)
    with torch.cuda.graph(graph):
        got = step(gru, x)
    for length in range(1, 40):  # crowd out the remembered lengths
        gru(x.new_ones(40, B, I), lengths=[length] * B)
    x.normal_()
    for module in (gru, on_cpu):
        module.weight_hh_l0.data.neg_()
    graph.replay()
    assert_tensors_close(got, step(on_cpu, x.cpu()))


def test_a_graph_refuses_what_it_could_not_replay(gpu):
    lstm, x = mt.LSTM(I, H, 2, dropout=0.5, device=gpu), torch.randn(T, B, I, device=gpu)
    lstm(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.neg_()
        with pytest.raises(RuntimeError, match="the same mask"):
            lstm(x)
        with pytest.raises(RuntimeError, match="first run it with the same lengths"):
            lstm.eval()(x, lengths=[4, 1, 1])


def test_lengths_on_the_gpu_are_checked(gpu):
    lengths = torch.tensor([1, T + 1, 2], device=gpu)
    with pytest.raises(ValueError, match="got 6 for row 1"):
        mt.GRU(I, H, device=gpu)(torch.ones(T, B, I, device=gpu), lengths=lengths)


def test_tensors_on_two_devices_are_refused(gpu):
    with pytest.raises(RuntimeError, match="not at the same device"):
        mt.LSTM(I, H)(torch.ones(T, B, I, device=gpu))


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_named_backend_does_the_work_and_tensors_stay_where_they_are(backend, home, gpu):
    lstm, x = nn.LSTM(I, H), torch.randn(T, B, I)
    want = both_passes(lstm, x)
    with mr.profile() as profile:
        got = both_passes(mt.convert(lstm, backend).to(home), x.to(home))
    assert {device for device, _ in profile.kernels} == {backend}
    assert {tensor.device.type for tensor in floats(got)} == {home}
    assert_tensors_close(got, want)


def test_a_view_that_reaches_past_32_bit_addresses(gpu):
    lstm = mt.LSTM(I, H, device=gpu)
    x = torch.empty(2**31 + 64, device=gpu).as_strided((3, B, I), (2**30, I, 1))
    x.copy_(torch.randn(3, B, I))
    assert torch.equal(lstm(x)[0], lstm(x.contiguous())[0])
