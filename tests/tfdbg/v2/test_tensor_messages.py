import pickle

import ml_dtypes  # noqa: F401
import numpy as np
import pytest

from tensorblame.tfdbg.tensors import to_array
from tensorblame.tfdbg.v2.tensor_pb2 import Tensor


def test_tensorflows_messages_give_their_arrays(made):
    for array, message in pickle.loads((made / "tensors.pickle").read_bytes()):
        found = to_array(Tensor.FromString(message))
        assert found is not None, array
        assert (found.dtype, found.shape) == (array.dtype, array.shape)
        assert found.tobytes() == array.tobytes()


@pytest.mark.parametrize(
    ("dims", "fields"),
    [
        ([2], {"dtype": 20}),
        ([2], {"dtype": 1, "content": b"abc"}),
        ([2], {"dtype": 1, "floats": [1, 2, 3]}),
        ([2**40], {"dtype": 1, "floats": [1]}),
        ([1], {"dtype": 6, "ints": [1000]}),
    ],
)
def test_a_message_with_no_array(dims, fields):
    assert to_array(Tensor(shape={"dims": [{"size": size} for size in dims]}, **fields)) is None


def test_an_empty_list_stands_for_zeros():
    assert np.array_equal(to_array(Tensor(dtype=1, shape={"dims": [{"size": 2}]})), [0, 0])
