import pytest

from tensorblame.capture import launcher

LAUNCHES = {
    "slurm": ({"SLURM_STEP_NUM_TASKS": "2"}, "SLURM_PROCID", "SLURM_JOB_ID"),
    "torchrun": ({"WORLD_SIZE": "2"}, "RANK", "TORCHELASTIC_RUN_ID"),
    "mpi": ({"OMPI_COMM_WORLD_SIZE": "2"}, "OMPI_COMM_WORLD_RANK", "PMIX_NAMESPACE"),
    "by hand": ({"WORLD_SIZE": "2", "MASTER_ADDR": "first"}, "RANK", "MASTER_PORT"),
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_ranks_share_a_run_and_jobs_do_not(monkeypatch, launch):
    shared, rank_variable, job_variable = LAUNCHES[launch]

    def process(job, rank):
        for name, value in {**shared, job_variable: job, rank_variable: rank}.items():
            monkeypatch.setenv(name, value)
        return launcher.run_name(), launcher.rank()

    (first, zero), (second, one), (other, _) = (
        process("7", "0"),
        process("7", "1"),
        process("8", "0"),
    )
    assert (zero, one) == (0, 1)
    assert first == second != other


def test_lone_processes_get_runs_of_their_own():
    assert len({launcher.run_name() for _ in range(3)}) > 1
