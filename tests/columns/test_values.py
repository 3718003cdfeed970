import ml_dtypes
import numpy as np
import pytest

from tensorblame.columns.traces import blank_rows
from tensorblame.columns.values import from_npy, measure, to_npy

FIGURES = ["size", "nan", "negative_inf", "positive_inf", "negative", "zero", "min", "max"]


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.bfloat16])
def test_figures_and_values(dtype):
    array = np.array([np.nan, -np.inf, np.inf, np.inf, -2, 0, -0.0, 3], dtype)
    rows = blank_rows(1)
    measure(array, rows[0])
    assert rows[FIGURES].tolist() == [(8, 1, 1, 2, 1, 2, -2, 3)]
    np.testing.assert_array_equal(from_npy(to_npy(array)), array.astype(np.float64))


def test_a_complex_number_is_judged_by_its_parts():
    rows = blank_rows(1)
    measure(np.array([complex(1e308, 1e308), complex(np.inf, np.nan), complex(0, np.inf)]), rows[0])
    assert rows[FIGURES[:4]].tolist() == [(3, 1, 0, 1)]
