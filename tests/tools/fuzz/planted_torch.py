"""Faults that show only under torch's modes and tracers, planted in subclasses of our GRU."""

import torch
from torch.nn.utils.rnn import PackedSequence

import metalrnn.torch as mt


class SoundGRU(mt.GRU):
    pass


class HidesFromTracersOnceWarmGRU(mt.GRU):
    """From the third call on, the input reaches the kernels by a way that no tracer sees."""

    calls = 0

    def forward(self, input, hx=None, *, lengths=None, resets=None):
        self.calls += 1
        if self.calls > 2 and torch.is_tensor(input) and not input.requires_grad:
            input = torch.from_numpy(input.numpy().copy())
        return super().forward(input, hx, lengths=lengths, resets=resets)


class KeepsBatchSizesAsConstantsGRU(mt.GRU):
    def forward(self, input, hx=None, *, lengths=None, resets=None):
        if isinstance(input, PackedSequence):
            input = input._replace(batch_sizes=torch.tensor(input.batch_sizes.tolist()))
        return super().forward(input, hx, lengths=lengths, resets=resets)


class SavesUnwrittenMemoryGRU(mt.GRU):
    """A saved tensor has a row to spare, which the backward pass never reads."""

    def forward(self, input, hx=None, *, lengths=None, resets=None):
        y, h = super().forward(input, hx, lengths=lengths, resets=resets)
        return y, _TimesOne.apply(h)


class _TimesOne(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        factors = h.new_empty(2)
        factors[:1].fill_(1)
        context.save_for_backward(factors)
        return h.clone()

    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[0][0]


class ForgetsTheStateInAModeGRU(mt.GRU):
    def forward(self, input, hx=None, *, lengths=None, resets=None):
        hx = None if torch.overrides.has_torch_function((self.weight_hh_l0,)) else hx
        return super().forward(input, hx, lengths=lengths, resets=resets)
