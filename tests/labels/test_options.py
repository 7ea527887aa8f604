import math

import pytest

from mapsam_edge.labels.options import LabelOptions
from mapsam_runtime.errors import InputError


@pytest.mark.parametrize("line_width", [0.5, 1, 1000])
def test_label_options_accept_line_width_in_range(line_width):
    assert LabelOptions(line_width=line_width).line_width == line_width


@pytest.mark.parametrize("line_width", [-1, 0, 1000.5, math.nan])
def test_line_width_error_states_accepted_range(line_width):
    with pytest.raises(InputError, match=r"--line-width .*greater than 0 .*1,000") as exc_info:
        LabelOptions(line_width=line_width)
    assert str(line_width) in str(exc_info.value).rpartition(";")[2]
