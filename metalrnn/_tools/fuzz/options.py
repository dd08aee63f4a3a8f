"""Tells an option that someone else's LSTM lacks from one that it gets wrong."""

from dataclasses import replace

from metalrnn._tools.fuzz import arguments
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.protocol import Refused
from metalrnn._tools.fuzz.targets import FactoryTarget

# An LSTM can be complete without these, so any exception on the simplest use of one is a refusal.
_EXTRAS = (
    "proj_size",
    "float64",
    "lengths",
    "lengths of zero",
    "resets",
    "unbatched input",
    "no steps",
    "no rows",
    "backward in eval mode",
    "a strided state",
)


class MissingOptions:
    """Finds the options that a target lacks, by trying each one alone, once."""

    def __init__(self, target: FactoryTarget) -> None:
        self._target = target
        self._failures: dict[tuple[str, str], Exception | None] = {}

    def explain(self, call: Recurrent, error: Exception) -> str | None:
        """The option whose lack made a call raise, or None if the error is a finding."""
        plain = Recurrent(call.kind, steps=2, batch=2, input_size=2, hidden_size=3)
        if self._failure("nothing", plain) is None:
            for option, probe in _probes(call, plain).items():
                failure = self._failure(option, probe)
                if _is_refusal(failure) or (failure is not None and option in _EXTRAS):
                    return option
        return (str(error) or type(error).__name__) if _is_refusal(error) else None

    def _failure(self, option: str, probe: Recurrent) -> Exception | None:
        key = probe.kind, option
        if key not in self._failures:
            self._failures[key] = None
            inputs = arguments.build(arguments.inputs(probe)) | arguments.step_controls(probe)
            try:
                module = self._target.module(probe)
                module.load(arguments.build(arguments.weights(probe)))
                _, backward = module.run(probe, inputs, 0)
                if probe.gradients:
                    backward()
            except Exception as error:
                self._failures[key] = error
        return self._failures[key]


def _is_refusal(error: Exception | None) -> bool:
    return isinstance(error, Refused | NotImplementedError)


def _probes(call: Recurrent, plain: Recurrent) -> dict[str, Recurrent]:
    """For each option that the call uses, a call that uses no other."""
    training = replace(plain, mode="training", gradients=("grad_y",))
    strided = {"h0": ("stepped", 1), "c0": ("stepped", 1)}
    probes = {
        "num_layers": (call.num_layers > 1, replace(plain, num_layers=2)),
        "bias=False": (not call.bias, replace(plain, bias=False)),
        "batch_first": (call.batch_first, replace(plain, batch_first=True)),
        "dropout": (call.dropout > 0, replace(plain, num_layers=2, dropout=0.5)),
        "bidirectional": (call.bidirectional, replace(plain, bidirectional=True)),
        "proj_size": (call.proj_size > 0, replace(plain, proj_size=2)),
        "float64": (call.dtype == "float64", replace(plain, dtype="float64")),
        "resets": (call.resets is not None, replace(plain, resets=((1, 0),))),
        "no steps": (call.steps == 0, replace(plain, steps=0)),
        "no rows": (call.batch == 0, replace(plain, batch=0)),
        "lengths": (call.lengths is not None, replace(plain, lengths=(2, 1))),
        "lengths of zero": (0 in (call.lengths or ()), replace(plain, lengths=(2, 0))),
        "unbatched input": (call.unbatched, replace(plain, batch=1, unbatched=True)),
        "backward": (call.mode != "inference", training),
        "backward in eval mode": (call.mode == "eval", replace(training, mode="eval")),
        "a strided state": (
            call.state and bool(call.views.keys() & strided.keys()),
            replace(plain, state=True, views=strided),
        ),
    }
    return {option: probe for option, (is_used, probe) in probes.items() if is_used}
