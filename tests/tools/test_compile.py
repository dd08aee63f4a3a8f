"""`metalrnn compile`, and the program's help."""

import errno
from pathlib import Path

import pytest
from click.testing import CliRunner

from metalrnn._tools.cli import main
from metalrnn.backend import registry
from metalrnn.backend.gpu import catalog
from tests.backend.cpu.support import python
from tests.backend.launchers.kernels import probe


def test_no_call_on_the_cpu_needs_a_kernel_that_the_command_left_out():
    """A profile counts loads too, so this holds whatever the cache had before."""
    printed = python("""
        from metalrnn._tools.cli import main
        from metalrnn.backend import registry
        from metalrnn.backend.cpu import threads
        from metalrnn.backend.preference import preferring
        from tests.support import KINDS, random_case, run
        main(["compile", "--device", "cpu"], standalone_mode=False)
        threads.cores = lambda: 2
        mr.set_num_threads(2)
        options = {"bidirectional": True, "dropout": 0.5, "device": "cpu"}
        with mr.profile() as profile:
            for dtype in ("float32", "float64"):
                for kind in KINDS.values():
                    layer = kind(4, 70, 2, **options, dtype=dtype)
                    for T, B in (30, 32), (3, 2), (0, 2):
                        case = random_case(layer, T, B)
                        run(layer, **case, lengths=np.arange(B) % (T + 1)), layer(case["x"])
                        y, _, tape = layer.forward(case["x"], lengths=[T] * B, recompute=True)
                        layer.backward(tape, y)
                z, c = np.ones((2, 12), dtype), np.ones((2, 3), dtype)
                mr.lstm_gates(z, c, device="cpu")
                mr.lstm_gates_backward(z, c, c, None, device="cpu")
            for narrow in ("float16", "int8"):
                mr.GRU(4, 70, 2, **options, weight_dtype=narrow)(np.ones((30, 2, 4)))
            for dtype in ("bool", "int16", "int32", "int64", "float16", "float32", "float64"):
                a = mr.asarray(np.ones((70, 70), dtype), device="cpu")
                rows, _ = mr.nonzero(a)
                mr.reshape(a.T, (-1,)), mr.concat([a, a]), a[rows[:3]]
                if dtype != "bool":
                    mr.sum(a + a), mr.index_add(a, rows[:3], a[:3])
                a[rows[:3]] = a[3:6]
        tensor_kernels = {name for name in registry.get("cpu").kernels() if "ward_" not in name}
        print(profile.compiles, tensor_kernels - {name for _, name in profile.kernels})
    """)
    assert printed[-2:] == ["0", "{'blas_matmul'}"]  # NumPy's own


@pytest.fixture
def compile_two_shaders(tmp_path, monkeypatch):
    monkeypatch.setenv("METALRNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(registry, "_opened", {})
    monkeypatch.setattr(catalog, "variants", lambda: [probe("y[i] = 1;"), probe("y[i] = 2;")])
    return lambda: CliRunner().invoke(main, ["compile", "--device", "emulator"])


def test_a_gpus_shaders_are_stored(compile_two_shaders, tmp_path, caplog):
    result = compile_two_shaders()
    assert result.exit_code == 0 and str(tmp_path) in result.stdout
    assert caplog.messages.count("compiling probe for device 'emulator'") == 2
    registry._opened.clear()
    assert "Compiling" not in compile_two_shaders().stderr


def test_a_full_disk_is_no_success(tmp_path, monkeypatch):
    from metalrnn.backend.cpu import precompile
    from metalrnn.backend.resources.numba_cache import NumbaCache

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("METALRNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(precompile, "steps", lambda: [lambda: NumbaCache().save("name", b"code")])
    result = CliRunner().invoke(main, ["compile", "--device", "cpu"])
    assert result.exit_code == 2 and "No space left" in result.stderr


def test_an_unknown_device_is_wrong_usage():
    result = CliRunner().invoke(main, ["compile", "--device", "abacus"])
    assert result.exit_code == 2 and "device must be one of" in result.stderr


@pytest.mark.parametrize("width", [50, 80])
def test_no_commands_summary_is_cut_off(width):
    shown = " ".join(CliRunner().invoke(main, ["--help"], terminal_width=width).stdout.split())
    for name in main.list_commands(None):
        assert f"{name} {main.get_command(None, name).help.splitlines()[0]}" in shown
