import re

from click.testing import CliRunner
from matplotlib.image import imread

from examples import custom_cell


def test_both_losses_fall_together_and_are_plotted(tmp_path):
    options = ["--steps", "20", "--length", "7", "--out", str(tmp_path / "cell.png")]
    result = CliRunner().invoke(custom_cell.main, options)
    assert result.exit_code == 0, result.output
    fused, loop = (
        [*map(float, pair)] for pair in re.findall(r"loss (\S+) to (\S+)", result.output)
    )
    assert fused[1] < fused[0] - 1 and abs(fused[1] - loop[1]) <= 2e-3
    assert imread(tmp_path / "cell.png").shape[:2] == (400, 700)
