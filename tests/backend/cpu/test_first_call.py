"""Ctrl-C stops a first call, which imports Numba and compiles, and the next call is right."""

import pytest

from tests.backend.cpu.support import python

CALLS = {
    "layer": 'mr.LSTM(5, 7, device="cpu", seed=0)(rng.normal(size=(6, 3, 5)).astype("f4"))[0]',
    "gates": 'mr.lstm_gates(rng.normal(size=(3, 28)), rng.normal(size=(3, 7)), device="cpu")[0]',
}
IN_AN_IMPORT = 'code.co_filename.endswith("numba/core/config.py")'
IN_A_CALLBACK_FROM_LLVM = 'code.co_name == "_raw_object_cache_notify"'


def script(call, body):
    return f"""
        import sys
        def call():
            rng = np.random.default_rng(0)
            return {CALLS[call]}
        {body}
        print(call().tobytes().hex())
    """


@pytest.mark.parametrize(
    ("call", "place"),
    [
        ("layer", IN_AN_IMPORT),
        ("layer", IN_A_CALLBACK_FROM_LLVM),
        ("gates", IN_A_CALLBACK_FROM_LLVM),
    ],
    ids=["importing", "compiling a layer", "compiling a kernel"],
)
def test_ctrl_c_stops_a_first_call_and_the_library_works_on(call, place, tmp_path):
    interrupted = f"""
        def interrupt(frame, *_):
            code = frame.f_code
            if {place}:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        usual, os.environ["METALRNN_CACHE_DIR"] = dict(os.environ), {str(tmp_path)!r}
        sys.setprofile(interrupt)
        try:
            call()
        except KeyboardInterrupt:
            print("stopped")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        del os.environ["METALRNN_CACHE_DIR"]
        os.environ.update(usual)
    """
    want = python(script(call, ""))
    assert python(script(call, interrupted)) == ["stopped", *want]
