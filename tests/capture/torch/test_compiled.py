"""Compiled code stays compiled, and what it hides is said to be hidden."""

import pytest
import torch

from tests.support.torch_models import assert_identical, mlp, this_line, train


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Counting:
    """A backend that counts what it compiles, and how often that runs."""

    graphs = calls = 0

    def __call__(self, graph, examples):
        self.graphs += 1

        def run(*inputs):
            self.calls += 1
            return graph(*inputs)

        return run


def test_it_is_compiled_during_a_trace_and_after(traced):
    backend = Counting()
    model = torch.compile(mlp(), backend=backend, fullgraph=True)
    with traced() as result:
        found = train(model)
    assert (backend.graphs, backend.calls) == (1, 3)
    assert_identical(found, train(mlp()))
    train(model)
    assert (backend.graphs, backend.calls) == (1, 6)
    assert result.run.has_gap("compiled code")
    assert not result.run.of("relu")


def test_kernels_that_dispatch_nothing_leave_no_stale_figure(traced):
    spoil = torch.compile(lambda x: x.div_(0).neg(), fullgraph=True)
    with traced() as result:
        x = torch.ones(3)
        made, line = spoil(x), this_line()
        x.abs(), made.exp()
    assert result.run.one("abs").inputs[0].positive_inf == 3
    (source,) = result.run.one("exp").inputs
    assert (source.op_type, source.line, source.negative_inf) == ("unobserved", line, 3)
    assert result.run.has_gap("compiled code")


def test_cond_runs(traced):
    with traced() as result:
        x = torch.ones(2)
        chosen = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))
    assert chosen.tolist() == [2, 2]
    assert result.run.has_gap("compiled code")


def test_a_compiled_step_and_optimizer_still_count_steps(traced):
    def run(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        return train(model, optimizer=optimizer, wrap=torch.compile(backend="aot_eager"))

    with traced() as result:
        found = run(mlp())
    assert_identical(found, run(mlp()))
    assert [trace.step for trace in result.run.of("loss")] == [0, 1, 2]
