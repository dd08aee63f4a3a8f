"""`metalrnn.torch.LSTM` on each of torch's devices, as targets for the fuzzer."""

import functools

import metalrnn.torch as mt

lstm_on_cpu = functools.partial(mt.LSTM, device="cpu")
lstm_on_mps = functools.partial(mt.LSTM, device="mps")
lstm_on_cuda = functools.partial(mt.LSTM, device="cuda")
