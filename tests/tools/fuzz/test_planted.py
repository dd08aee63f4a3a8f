"""The default run finds each planted fault within 200 cases, and reduces it to a small one."""

import pytest

from metalrnn._tools.fuzz import casefile
from metalrnn._tools.fuzz.runner import fuzz
from metalrnn._tools.fuzz.shrink import shrink
from tests.tools.fuzz.planted import TENSOR_FAULTS, plant
from tests.tools.fuzz.support import InProcess, planted, run_script, script_of

# By wrapper, a part of the report that it must get.
LSTM_FAULTS = {
    "OutputTransposed": "Likely: transposed",
    "BackwardFailsWithBatchFirst": "RuntimeError: incompatible shapes",
    "BidirectionalFailsWithDropout": "RuntimeError: incompatible shapes",
    "InputGradientTransposed": "Likely: transposed",
    "InputGradientTransposedIfSquare": "Likely: transposed",
    "InputGradientZero": "Likely: all zero",
    "LayersReversed": "Likely: layers reversed",
    "EveryLayerUsesTheFirstInput": "grad_weight_ih_l1 is wrong",
    "WrongSliceOfTheState": "is wrong",
    "NoStateGradients": "grad_h0 is wrong: the target did not return it",
    "OneBiasWithoutGradient": "grad_bias_hh_l0 is wrong",
    "BackwardNeedsTheOutputsGradient": "grad_y is undefined",
    "BackwardIgnoresDropout": "Likely: the backward pass ignores the dropout mask",
    "OneDropoutMask": "Likely: one dropout mask for every call",
    "DropoutStaysOnAfterTraining": "y is wrong",
    "TanhOverflows": "Likely: NaN",
    "GatesStopShortOfZero": "is wrong",
    "TinyGradientsAreFlushed": "grad_x is wrong",
    "KeepsItsFirstWeights": "is wrong",
}


def found_and_shrunk(worker):
    finding = fuzz(worker, cases=200).finding
    assert finding is not None
    small = shrink(worker, 0, finding)
    assert worker.run(casefile.loads(casefile.dumps(small.case))).problem == small.problem
    return small


@pytest.mark.parametrize("fault", LSTM_FAULTS)
def test_a_fault_in_an_lstm_is_found_shrunk_and_reproduced(fault):
    worker = planted(fault)
    finding = found_and_shrunk(worker)
    assert LSTM_FAULTS[fault] in str(finding.problem)
    assert len(finding.case) <= 2
    for call in finding.case:
        assert max(call.steps, call.batch, call.input_size, call.hidden_size, call.num_layers) <= 4
    assert planted("Sound").run(finding.case).problem is None

    script = script_of(worker, finding)
    with pytest.raises(AssertionError if finding.problem.kind == "wrong" else RuntimeError):
        run_script(script)
    run_script(script.replace(fault, "Sound"))


@pytest.mark.parametrize("fault", TENSOR_FAULTS)
def test_a_fault_in_tensors_is_found_shrunk_and_reproduced(fault):
    worker = InProcess()
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant(monkeypatch, fault)
        finding = found_and_shrunk(worker)
        script = script_of(worker, finding)
        with pytest.raises(AssertionError):
            run_script(script)
    (program,) = finding.case
    assert len(program.steps) <= 10
    assert all(size <= 4 for step in program.steps for size in step.options.get("shape", ()))
    assert worker.run(finding.case).problem is None
    run_script(script)


def test_the_wrapper_alone_gives_no_finding():
    assert fuzz(planted("Sound"), cases=200).finding is None


def test_a_fault_in_a_torch_module_is_reproduced_with_torch():
    worker = planted("torch_with_reversed_layers")
    finding = found_and_shrunk(worker)
    assert (finding.problem.output, finding.problem.likely) == ("h", "layers reversed")
    script = script_of(worker, finding)
    with pytest.raises(AssertionError):
        run_script(script)
    run_script(
        script.replace("tests.tools.fuzz.planted.torch_with_reversed_layers", "torch.nn.LSTM")
    )
