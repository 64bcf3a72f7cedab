"""What the variables of a launcher mean for a plan and an engine."""

import pytest

from sluice import LLM, PlanError, _core, moe
from sluice.locate import plan_model
from synthetic.configs import tiny_config

SBATCH = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 8, "SLURM_NPROCS": 8, "SLURM_PROCID": 0}
SRUN = SBATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 8}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": 8, "OMPI_COMM_WORLD_LOCAL_SIZE": 8, "OMPI_COMM_WORLD_RANK": 3}


@pytest.fixture
def launch_with(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ({"PMI_SIZE": 2}, "MPICH"),
        (SBATCH | {"PMI_SIZE": 4, "PMI_RANK": 3}, "Intel MPI"),
        ({"MV2_COMM_WORLD_SIZE": 2, "PMI_SIZE": 2}, "MVAPICH"),
        (SRUN, "srun"),
        (SRUN | {"PMI_SIZE": 8}, "srun"),
        (SRUN | {"SLURM_PTY_PORT": 4000, "SLURM_PROCID": 1}, "srun"),
        ({"WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0}, "torchrun"),
        ({"FLUX_JOB_SIZE": 2, "PMI_SIZE": 2}, "Flux"),
        ({"PALS_LOCAL_SIZE": 4, "PALS_RANKID": 0}, "PALS"),
        ({"PMIX_RANK": 1}, "PMIx"),
    ],
)
def test_another_launcher_is_refused_by_name(model, launch_with, variables, launcher):
    launch_with(variables)
    cause = f"{launcher}.*Open MPI's mpirun.*--ep-size 1"
    for options in ({}, {"ep_size": 2}):
        with pytest.raises(PlanError, match=cause):
            plan_model(model, options)
        with pytest.raises(PlanError, match=cause):
            LLM(model, **options)
    with pytest.raises(PlanError, match=cause):
        _core.launcher_rank(_core.EngineOptions())


@pytest.mark.parametrize(
    "variables",
    [
        SBATCH,
        SRUN | {"SLURM_STEP_NUM_TASKS": 1},
        SRUN | {"SLURM_PTY_PORT": 4000},
        SRUN | {"SLURM_PROCID": 1, "OMPI_COMM_WORLD_SIZE": 1},
        {"PMI_SIZE": 1, "PMI_RANK": 0, "PMIX_RANK": 0},
        {"PMI_SIZE": ""},
        {"WORLD_SIZE": 8},
        {"WORLD_SIZE": 1, "RANK": 0},
    ],
)
def test_one_process_is_not_refused(model, launch_with, variables):
    launch_with(variables)
    assert plan_model(model, {})["device"]["ep_size"] == 1
    assert _core.launcher_rank(_core.EngineOptions()) == 0


@pytest.mark.parametrize("variables", [SRUN, {"WORLD_SIZE": 2, "RANK": 1}, MPIRUN])
def test_an_ep_size_of_one_makes_a_separate_engine(model, launch_with, variables):
    launch_with(variables)
    with LLM(model, ep_size=1) as llm:
        assert llm.plan["device"]["ep_size"] == 1
    options = _core.EngineOptions()
    options.ep_size = 1
    assert _core.launcher_rank(options) == 0


def test_the_operator_alone_is_not_refused(launch_with):
    launch_with({"WORLD_SIZE": 2, "RANK": 1})
    assert moe.Group(threads=1).size == 1


def test_mpirun_gives_the_rank_even_inside_srun(launch_with):
    launch_with(SRUN | MPIRUN | {"PMIX_RANK": 3})
    assert _core.launcher_rank(_core.EngineOptions()) == 3


def test_a_plan_under_mpirun_refuses_what_the_engine_would(model, make_model, launch_with):
    launch_with(MPIRUN)
    with pytest.raises(PlanError, match="ep_size is 2, but mpirun started 8"):
        plan_model(model, {"ep_size": 2})
    with pytest.raises(PlanError, match=r"mpirun started 8.*no routed experts.*--ep-size 1"):
        plan_model(make_model(tiny_config("qwen3_5")), {})


@pytest.mark.parametrize(
    ("device", "sharing_ranks"), [("cuda:sm90", 1), ("ascend:a2", 1), ("ascend:a3", 1), ("cpu", 8)]
)
def test_only_cpu_ranks_share_memory_under_mpirun(model, launch_with, device, sharing_ranks):
    alone = plan_model(model, {"device": device, "ep_size": 8})
    launch_with(MPIRUN)
    plan = plan_model(model, {"device": device})
    assert (plan["device"]["ep_size"], plan["memory"]["sharing_ranks"]) == (8, sharing_ranks)
    assert plan["memory"]["total_bytes"] == alone["memory"]["total_bytes"]
