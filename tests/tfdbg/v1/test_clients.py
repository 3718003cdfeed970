"""TensorFlow's own wrappers and hooks, unchanged."""

import numpy as np
import pytest

from tensorblame.v1 import events_pb2 as events


@pytest.mark.parametrize("name", ["wrapper", "hook"])
def test_the_path_of_a_debug_url_names_the_run(recorded, name):
    history = recorded.client.history(name, run=name)
    assert history["health"].tolist() == ["finite", "non-finite"]
    assert history["step"].tolist() == [0, 1]
    assert recorded.client.value(name, run=name, step=0) == 2
    assert "Recorder" in recorded.client.node(name, run=name).notes[0]


@pytest.mark.parametrize("name", ["board_wrapper", "board_hook"])
def test_tensorboards_clients_are_ungated_and_bring_their_source(recorded, name):
    [run] = [run.name for run in recorded.client.runs().runs if run.name.startswith("tfdbg-")]
    assert recorded.client.history(name, run=run)["nan"].tolist() == [0, 1]
    [stop] = recorded.client.step(run=run, to=name, non_finite=True).stops
    assert stop.frame.text.strip() == "root = tf.sqrt(x, name=name)"
    assert stop.inputs[0].trace.min == -1


def test_a_numeric_summary_gives_figures_and_no_value(recorded):
    sound, bad = recorded.client.traces("summary", run="summary").traces
    assert (sound.dtype, sound.size, sound.max, sound.health) == (
        "float32",
        1,
        2,
        events.HEALTH_FINITE,
    )
    assert (bad.nan, bad.HasField("max")) == (1, False)
    assert "DebugIdentity" in recorded.client.tensor("summary", run="summary").notes[0]


def test_a_count_of_no_nans_is_not_a_clean_bill(recorded):
    assert recorded.client.history("nans", run="nans")["health"].tolist() == ["", "non-finite"]


def test_a_variable_that_is_not_initialized_is_not_taken_for_zeros(recorded):
    assert recorded.client.history("weight", run="training")["health"][0] == ""
    assert not recorded.client.tensor("weight", run="training", step=0).npy


def test_a_recorder_adds_stacks_and_times_to_a_stream(recorded):
    client = recorded.client
    update = "GradientDescent/update_weight/ApplyGradientDescent"
    np.testing.assert_allclose(
        client.value(update, run="training", step=2), [0.64, 1.28], rtol=1e-6
    )
    assert client.node(update, run="training").node.phase == events.PHASE_OPTIMIZER
    [timed] = client.profile(run="training", node=update, step=range(1, 3)).nodes
    assert (timed.executions, timed.function) == (2, "recorder_beside_a_stream")
