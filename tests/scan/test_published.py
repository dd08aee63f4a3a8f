"""Published cells give their own loop's values and gradients, on every device."""

import pytest
import torch

from tests.scan import published
from tests.scan.support import compare, ragged

every_cell = pytest.mark.parametrize("kind", published.CELLS, ids=lambda kind: kind.__name__)


@every_cell
def test_a_published_cell_matches_its_loop(device, kind):
    cell = kind()
    compare(cell, *cell.sample(), device=device, output=cell.output)
    for reverse in False, True:
        compare(
            cell, *cell.sample(), device=device, output=cell.output, reverse=reverse, **ragged()
        )


@every_cell
def test_a_published_cell_matches_its_loop_in_float64(kind):
    cell = kind()
    compare(cell, *cell.sample(), dtype=torch.float64, output=cell.output)
