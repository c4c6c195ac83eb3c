"""The comparisons that other tests rely on."""

import pytest
import torch
from reference import largest, largest_error


@pytest.mark.parametrize("place", range(3))
def test_a_nan_fails_wherever_it_stands(place):
    values = torch.ones(3, 1)
    assert (largest([1, 3, 2]), largest_error(values, 2 * values)) == (3, 0.5)
    values[place] = torch.nan
    with pytest.raises(AssertionError, match="NaN"):
        largest(values)
    with pytest.raises(AssertionError, match="NaN"):
        largest_error(values, torch.ones(3, 1))


def test_a_missing_tensor_fails():
    with pytest.raises(ValueError, match="shorter"):
        largest_error(torch.ones(3, 1), torch.ones(2, 1))
