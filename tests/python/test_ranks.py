"""The whole model over worker processes: placements, faults and what is left behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from accuracy import random_tokens
from sluice import LLM, DeviceError, SamplingParams
from synthetic.configs import tiny_config
from synthetic.storage import MODELSLIM, Layout, write_json

PROMPTS = [random_tokens(length) for length in (1, 5, 70, 33, 2)]
SAMPLED = [
    SamplingParams(temperature=2.0, seed=seed, max_tokens=12, ignore_eos=True)
    for seed in range(len(PROMPTS))
]
PATIENCE_S = 60  # only a hang takes this long


def children(pid="self"):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return {int(child) for path in lists for child in path.read_text().split()}


def worker_of_rank(rank):
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_text().split("\0") for pid in children()}
    [pid] = [pid for pid, words in commands.items() if words[2:3] == [str(rank)]]
    return pid


def stat_fields(pid):
    """From the state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_running(pid):
    try:
        return stat_fields(pid)[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def results(llm):
    tokens = [result.outputs[0].token_ids for result in llm.generate(PROMPTS, SAMPLED)]
    return tokens, llm.logits(PROMPTS[2]).view(np.uint32).tolist()


@pytest.mark.parametrize("layout", [Layout(stacked=True), MODELSLIM], ids=["bf16", "modelslim"])
@pytest.mark.parametrize("arrangement", ["all on one rank", "copies everywhere", "interleaved"])
def test_any_placement_gives_the_bits_of_one_rank(make_model, tmp_path, layout, arrangement):
    folder = make_model(layout=layout)
    with LLM(folder) as llm:
        expected = results(llm)
        layers, count = llm.expert_load().shape
    experts = list(range(count))
    ranks = {
        "all on one rank": [[], [], experts],
        "copies everywhere": [experts[:2], experts, experts[1:]],
        "interleaved": [experts[rank::3] for rank in range(3)],
    }[arrangement]
    placement = tmp_path / "placement.json"
    write_json(
        placement, {"format": "sluice-expert-placement", "version": 1, "layers": [ranks] * layers}
    )
    with LLM(folder, ep_size=3, expert_placement=str(placement)) as llm:
        assert results(llm) == expected


def test_the_command_gives_the_text_of_one_rank(cli, model):
    arguments = ("run", model, "hello", "--max-tokens", 12, "--temperature", 0)
    alone, spread = cli(*arguments), cli(*arguments, "--ep-size", 4)
    assert (spread.returncode, spread.stdout) == (0, alone.stdout)
    assert alone.stdout.strip()


def test_a_rank_that_cannot_load_says_why(make_model):
    last = f"experts.{tiny_config()['num_experts'] - 1}.up_proj.weight"

    def spoil_an_expert_of_the_last_rank(tensors):
        tensors[next(name for name in tensors if name.endswith(last))][0, 0] = np.nan

    before = children()
    with pytest.raises(DeviceError, match=f"rank 1 failed: .*{last} holds a value that is not"):
        LLM(make_model(damage=spoil_an_expert_of_the_last_rank), ep_size=2, quantize="w8a8")
    assert children() == before


def test_ctrl_c_is_left_to_the_front(model):
    with LLM(model, ep_size=2) as llm:
        expected = results(llm)
        os.kill(worker_of_rank(1), signal.SIGINT)
        assert results(llm) == expected


def test_idle_ranks_sleep(model):
    with LLM(model, ep_size=3) as llm:
        results(llm)
        workers = [worker_of_rank(rank) for rank in (1, 2)]
        deadline = time.monotonic() + PATIENCE_S
        asleep_for = 0
        while asleep_for < 20:  # a spinning process is never seen in state S
            asleep = all(stat_fields(pid)[0] == "S" for pid in workers)
            asleep_for = asleep_for + 1 if asleep else 0
            assert time.monotonic() < deadline
            time.sleep(0.01)


def shared_files(pid):
    """What the process has mapped so that its writes reach the file."""
    mappings = [
        line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
    ]
    return {fields[-1] for fields in mappings if fields[1] == "rw-s"}


def test_killing_the_front_leaves_nothing(model):
    program = "import sluice, sys; llm = sluice.LLM(sys.argv[1], ep_size=3); print(); input()"
    command = [sys.executable, "-uc", program, model]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as front:
        front.stdout.readline()
        workers = children(front.pid)
        assert len(workers) == 2
        for files in map(shared_files, (front.pid, *workers)):
            assert "/memfd:sluice (deleted)" in files
            assert all(name.endswith(" (deleted)") for name in files)
        os.kill(min(workers), signal.SIGSTOP)
        front.kill()
    deadline = time.monotonic() + PATIENCE_S
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
