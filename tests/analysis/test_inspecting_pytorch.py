"""The graph, values, steps and time of a real PyTorch run."""

import numpy as np
import pandas as pd
import pytest
import torch

import tensorblame
from tensorblame import NotFoundError

RUN = "inspected pytorch"


@pytest.fixture(scope="module")
def hidden(shared_server):
    """Trains until the logarithm meets zero in step 2, and returns each step's activations."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    seen = []
    with tensorblame.trace(
        RUN, server=shared_server, framework="torch", profile=True, values="tanh:|tanh$"
    ):
        for step in range(3):
            seen.append(model(torch.ones(2, 4)))
            loss = torch.log(seen[-1].abs() * (2 - step)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return [each.detach().numpy() for each in seen]


def test_values_are_the_models_own(hidden, shared_client):
    for step, expected in enumerate(hidden):
        value = shared_client.value("Sequential.1/tanh[1, ::2]", run=RUN, step=step)
        np.testing.assert_array_equal(value, expected[1, ::2])
    with pytest.raises(NotFoundError, match=r"trace\(values="):
        shared_client.value("loss", run=RUN)


def test_the_history_of_the_loss_is_a_table(hidden, shared_client):
    frame = pd.DataFrame(shared_client.history("loss", run=RUN))
    assert frame["health"].tolist() == ["finite", "finite", "non-finite"]
    assert frame["max"][1] == pytest.approx(np.log(np.abs(hidden[1])).mean())


def test_the_first_bad_op_is_found_with_its_line_and_input(hidden, shared_client):
    reply = shared_client.step(run=RUN, non_finite=True)
    [stop] = reply.stops
    assert (reply.step, stop.node.op_type, stop.inputs[0].trace.max) == (2, "log", 0)
    assert "torch.log(seen" in stop.frame.text
    first = shared_client.tensors(run=RUN, health="non-finite").tensors[0]
    assert first.node_id == stop.node.id


def test_the_graph_leads_from_a_gradient_to_its_forward_op(hidden, shared_client):
    [backward] = shared_client.nodes(run=RUN, op_type="tanh_backward").nodes
    assert shared_client.node(backward.name, run=RUN).forward.name == "Sequential.1/tanh"
    branches = shared_client.inputs(backward.name, run=RUN, depth=0).branches
    assert "addmm" in {branch.neighbor.op_type for branch in branches}


def test_the_lines_add_up_to_the_profile(hidden, shared_client):
    profile = shared_client.profile(run=RUN, step=range(1, 3))
    lines = shared_client.annotate_profile(__file__, run=RUN, step=range(1, 3)).lines
    assert sum(line.exec_ns for line in lines) == profile.exec_ns > 0
    assert [node.executions for node in profile.nodes if node.op_type == "log"] == [2]
