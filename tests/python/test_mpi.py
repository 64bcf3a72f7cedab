"""Ranks under mpirun: on this host, and on two that are network namespaces."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest

from synthetic.configs import tiny_config
from synthetic.weights import draft_head_tensors, random_tensors

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
needs_mpi4py = pytest.mark.skipif(not find_spec("mpi4py"), reason="needs mpi4py")

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--timeout", 100]
ON_THIS_HOST = ["--mca", "btl", "self,vader"]
GREEDY = ["hello there", "--temperature", "0", "--max-tokens", "30", "--threads", "1"]

SAME_LOGITS = """
import sys
import numpy as np
import sluice
with sluice.LLM(sys.argv[1], quantize="w8a8", threads=1, moe=sys.argv[3]) as llm:
    np.save(sys.argv[2], llm.logits(list(range(150))))
"""

TWO_TURNS = """
import sys
from sluice import LLM, SamplingParams
model, out, tp_size, drafts = sys.argv[1:]
params = SamplingParams(temperature=2.0, seed=1, max_tokens=12, logprobs=2, ignore_eos=True)
with LLM(model, threads=1, tp_size=int(tp_size), num_speculative_tokens=int(drafts)) as llm:
    [first] = llm.generate(list(range(90)), params)
    [second] = llm.generate([*range(90), *first.outputs[0].token_ids, 7], params)
    assert second.num_cached_tokens >= 90
    with open(out, "w") as file:
        print(first.outputs, second.outputs, llm.logits([1, 2, 3]).tobytes(), file=file)
"""

OPERATOR = """
import os, signal, sys
import numpy as np
from mpi4py import MPI
import sluice
from moe_layer import ROUTED, SHARED, TOP_K, random_tokens, result_of_one_rank

world = MPI.COMM_WORLD
group = sluice.moe.Group(communicator=world.Split(0, -world.rank), threads=1)
assert group.rank == world.size - 1 - world.rank
experts = group.pack(ROUTED, top_k=TOP_K, shared=SHARED)
if len(sys.argv) > 1 and group.rank == 1:
    os.kill(os.getpid(), getattr(signal, sys.argv[1]))
tokens = random_tokens(5000 * group.rank)  # none on one rank, and more than a queue holds on others
np.testing.assert_array_equal(experts(*tokens), result_of_one_rank(tokens))
if world.allreduce(1) == world.size and world.rank == 0:
    print("equal")
"""

DEADLOCK = """
import ctypes, os, signal, sys
from pathlib import Path
import sluice

pid_file = Path(sys.argv[2])
if os.environ["OMPI_COMM_WORLD_RANK"] == "2":
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGUSR1, libc.pause)  # holds the main thread, and no other, for ever
    pid_file.write_text(str(os.getpid()))
with sluice.LLM(sys.argv[1], threads=1) as llm:
    os.kill(int(pid_file.read_text()), signal.SIGUSR1)
    llm.logits([1, 2, 3])
"""

DEADLOCKED_RANK_0 = """
import ctypes, os, signal, sys
import sluice

libc = ctypes.CDLL(None)
libc.signal(signal.SIGUSR1, libc.pause)
with sluice.LLM(sys.argv[1], threads=1) as llm:
    stepping_thread = max(map(int, os.listdir("/proc/self/task")))  # the last to be started
    libc.tgkill(os.getpid(), stepping_thread, signal.SIGUSR1)
    llm.logits([1, 2, 3])
"""


def launch(*command):
    return subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        cwd=Path(__file__).parent,
        timeout=120,
    )


def python_on_ranks(ranks, *arguments):
    return launch(*MPIRUN, *ON_THIS_HOST, "-n", ranks, sys.executable, *arguments)


@pytest.fixture(scope="module")
def text_of_one_rank(model):
    """Also under mpirun, whose ranks write to a terminal and so escape control characters."""
    text = python_on_ranks(1, "-m", "sluice", "run", model, *GREEDY).stdout
    assert text.strip()
    return text


def test_text_is_that_of_one_rank(model, text_of_one_rank):
    result = python_on_ranks(3, "-m", "sluice", "run", model, *GREEDY)
    assert (result.returncode, result.stdout) == (0, text_of_one_rank), result.stderr


@pytest.mark.parametrize(("ranks", "moe"), [(2, "unfused"), (4, "fused"), (8, "fused")])
def test_logits_are_those_of_one_rank(model, tmp_path, ranks, moe):
    one, many = tmp_path / "one.npy", tmp_path / "many.npy"
    launch(sys.executable, "-c", SAME_LOGITS, model, one, "auto")
    result = python_on_ranks(ranks, "-c", SAME_LOGITS, model, many, moe)
    assert result.returncode == 0, result.stderr
    assert many.read_bytes() == one.read_bytes()


def test_ranks_with_different_models_are_refused(model, make_model):
    other = make_model(tiny_config(num_experts_per_tok=1))
    run = ["-n", 1, sys.executable, "-m", "sluice", "run"]
    result = launch(*MPIRUN, *ON_THIS_HOST, *run, model, *GREEDY, ":", *run, other, *GREEDY)
    assert result.returncode != 0
    assert "rank 1" in result.stderr


def test_a_deadlocked_rank_ends_the_job(model, tmp_path):
    result = python_on_ranks(3, "-c", DEADLOCK, model, tmp_path / "pid")
    assert result.returncode != 0
    # mpirun ends the job with the first rank that reports it, which need not be rank 0.
    assert re.search(r"DeviceError: .*rank 2 (failed: it is stuck|has not answered)", result.stderr)


def test_a_deadlocked_rank_0_ends_the_job(model):
    result = python_on_ranks(2, "-c", DEADLOCKED_RANK_0, model)
    assert result.returncode != 0
    assert "rank 1 failed: rank 0 " in result.stderr


@needs_mpi4py
def test_operator_joins_by_a_communicator():
    result = python_on_ranks(3, "-c", OPERATOR)
    assert (result.returncode, result.stdout) == (0, "equal\n"), result.stderr


@needs_mpi4py
@pytest.mark.parametrize(
    ("signal", "message"), [("SIGKILL", "signal 9"), ("SIGSTOP", "rank 1 has not answered")]
)
def test_a_lost_rank_ends_the_job(signal, message):
    result = python_on_ranks(2, "-m", "mpi4py", "-c", OPERATOR, signal)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.fixture
def two_hosts():
    """The names of two network namespaces, by their addresses on the veth pair that joins them."""
    hosts = {f"10.0.0.{i}": f"sluice-{uuid.uuid4().hex[:8]}" for i in (1, 2)}
    first, second = hosts.values()
    steps = [f"netns add {name}" for name in hosts.values()]
    steps.append(f"-n {first} link add wire type veth peer name wire netns {second}")
    for address, name in hosts.items():
        steps.append(f"-n {name} address add {address}/24 dev wire")
        steps += [f"-n {name} link set {device} up" for device in ("lo", "wire")]

    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, to make network namespaces")
    try:
        for step in steps:
            if (result := launch("ip", *step.split())).returncode != 0:
                pytest.skip(f"needs network namespaces; ip {step}: {result.stderr.strip()}")
        yield hosts
    finally:
        for name in hosts.values():
            launch("ip", "netns", "delete", name)


@pytest.mark.parametrize("tp_size", [1, 2, 3, 5])
def test_bits_across_two_hosts(two_hosts, tmp_path, make_model, tp_size):
    model = make_model(tensors=random_tensors(tiny_config()) | draft_head_tensors(tiny_config()))
    one, many = tmp_path / "one", tmp_path / "many"
    launch(sys.executable, "-c", TWO_TURNS, model, one, 1, 0)
    ranks = {1: 2, 2: 4}.get(tp_size, tp_size)
    first, second = two_hosts.values()
    # Stands in for ssh, which mpirun calls with a host and a command line.
    agent = tmp_path / "agent"
    agent.write_text(
        "#!/bin/sh\nshift\n"
        f'exec ip netns exec {second} unshare --uts sh -c "hostname {second}; $*"\n'
    )
    agent.chmod(0o755)
    result = launch(
        *["ip", "netns", "exec", first, *MPIRUN, "--host", ",".join(two_hosts), "-n", ranks],
        *["--mca", "plm_rsh_agent", agent, "--mca", "btl", "self,tcp", "--map-by", "node"],
        *[sys.executable, "-c", TWO_TURNS, model, many, tp_size, 2],
    )
    assert result.returncode == 0, result.stderr
    assert many.read_text() == one.read_text()

    [wire] = json.loads(launch("ip", "-n", second, "-s", "-j", "link", "show", "wire").stdout)
    assert wire["stats64"]["rx"]["packets"] > 100  # a message for each layer of each step
