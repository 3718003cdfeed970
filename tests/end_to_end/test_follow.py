import shutil
import signal
import subprocess
import sys

from tests.support import dumps, records
from tests.support.processes import COMMAND, command, wait_until, write_script

# Ours is imported first here. The maker of the other dumps imports TensorFlow first.
TRAIN = """
    import sys
    import tensorblame.tfdbg.v2.importer
    import tensorflow as tf
    import model

    writer = tf.debugging.experimental.enable_dump_debug_info(sys.argv[1], "FULL_HEALTH", -1)
    step, weights = tf.function(model.descend, autograph=False), tf.Variable(tf.eye(4))
    for _ in sys.stdin:
        step(tf.ones((3, 4)), weights)
        writer.FlushNonExecutionFiles()
        writer.FlushExecutionFiles()
"""


def test_a_live_run_is_followed(shared_server, shared_client, tmp_path, tmp_path_factory):
    def steps():
        return sum(run.steps for run in shared_client.runs().runs if run.name == "followed")

    project, dump = shutil.copytree(dumps.SCRIPTS, tmp_path / "größe 1"), tmp_path / "not yet"
    follow = [*COMMAND, "import", dump, "--follow", "--run", "followed", "--server", shared_server]
    train = [sys.executable, write_script(project / "train.py", TRAIN), dump]
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as importer:
        try:
            with subprocess.Popen(train, stdin=subprocess.PIPE, bufsize=0) as training:
                for step in (1, 2, 3):
                    training.stdin.write(b"\n")
                    wait_until(lambda: steps() == step, 120)  # noqa: B023
            # Another process's files join the folder.
            shutil.copytree(dumps.make(tmp_path_factory) / "eager", dump, dirs_exist_ok=True)
            wait_until(lambda: steps() == 5)
        finally:
            importer.send_signal(signal.SIGINT)
        assert "from 2 processes" in importer.stdout.read()
    assert (importer.returncode, training.returncode) == (0, 0)

    dumps.import_dump(dump, shared_server, "at once")
    shutil.rmtree(project)
    followed, at_once = (shared_client.sources(run=run).files for run in ("followed", "at once"))
    assert followed == at_once
    lines = shared_client.annotate(f"{project}/model.py", run="followed").lines
    assert lines[dumps.line_of("tf.split(") - 1].traces > 0


def test_damage_fails_the_command_after_all_is_stored(shared_server, tmp_path, tmp_path_factory):
    dump = shutil.copytree(dumps.make(tmp_path_factory) / "graph", tmp_path / "dump")
    path = dumps.file_of(dump, "execution")
    path.write_bytes(records.flipped(path.read_bytes(), 20))
    done = command("import", dump, "--run", "damaged", "--server", shared_server, check=False)
    assert done.returncode == 1
    assert done.stdout.startswith("Run damaged: added ")
    assert f"damage: {path}, byte 0: " in done.stderr
