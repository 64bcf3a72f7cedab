"""A lost worker is replaced, and requests see only a pause."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from accuracy import random_tokens
from server.harness import eventually
from sluice import LLM, DeviceError, RequestError, SamplingParams
from synthetic.configs import tiny_config
from synthetic.weights import draft_head_tensors, random_tensors
from test_ranks import PROMPTS, SAMPLED, children, results, worker_of_rank

CONFIG = tiny_config(
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    max_position_embeddings=1 << 16,
)


@pytest.fixture(scope="module")
def folder(make_model):
    return make_model(CONFIG, tensors=random_tensors(CONFIG) | draft_head_tensors(CONFIG))


def has_recovered(llm, restarts):
    stats = llm._engine.stats()
    return stats.rank_restarts >= restarts and not stats.recovering


def test_only_the_dead_rank_starts_again_even_when_idle(folder):
    with LLM(folder, ep_size=4, tp_size=2, threads=1) as llm:
        expected, load = results(llm), llm.expert_load()
        before, dead = children(), worker_of_rank(2)
        os.kill(dead, signal.SIGKILL)
        eventually(lambda: has_recovered(llm, 1))
        assert before - children() == {dead}
        assert (llm.expert_load() >= load).all()
        assert results(llm) == expected
        assert llm._engine.stats().rank_restarts == 1


def freeze_main_thread(pid):
    """Unlike SIGSTOP, this leaves the thread that sends heartbeats running."""
    ptrace_seize, ptrace_interrupt = 0x4206, 0x4207
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(ptrace_seize, pid, None, None) != 0:
        pytest.skip("needs the right to trace a child process")
    assert ptrace(ptrace_interrupt, pid, None, None) == 0
    os.waitpid(pid, 0)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda pid: os.kill(pid, signal.SIGSTOP), "rank 2 has stopped responding"),
        (freeze_main_thread, "rank 2 failed: it is stuck"),
    ],
    ids=["stopped", "deadlocked"],
)
def test_a_silent_rank_is_named_and_not_those_that_wait_for_it(folder, capfd, harm, cause):
    before = children()
    with LLM(folder, ep_size=3) as llm:
        expected, bystander = results(llm), worker_of_rank(1)
        harm(worker_of_rank(2))
        assert results(llm) == expected
        assert worker_of_rank(1) == bystander
    assert f"sluice: {cause}" in capfd.readouterr().err
    assert children() == before


def test_a_rank_that_cannot_load_again_ends_the_engine(make_model):
    folder, before = make_model(CONFIG), children()
    with LLM(folder, tp_size=2) as llm:
        (folder / "config.json").unlink()
        os.kill(worker_of_rank(1), signal.SIGKILL)
        message = "rank 1 failed: .*config.json.*lost 10 times in a row"
        with pytest.raises(DeviceError, match=message):
            llm.generate(PROMPTS, SAMPLED)
        with pytest.raises(DeviceError, match=message):
            llm.logits([1])
    assert children() == before


def test_a_request_that_kills_a_rank_twice_fails_alone(folder):
    long = random_tokens(20_000)  # one step, which takes seconds
    with LLM(folder, tp_size=2, max_num_batched_tokens=len(long), threads=1) as llm:
        expected = results(llm)
        with ThreadPoolExecutor(1) as pool:
            fatal = pool.submit(llm.generate, long, SamplingParams(max_tokens=1))
            for restarts in (0, 1):
                eventually(lambda count=restarts: has_recovered(llm, count))
                eventually(lambda: llm._engine.stats().step_seconds > 0.02)
                os.kill(worker_of_rank(1), signal.SIGKILL)
            with pytest.raises(RequestError, match="a rank died twice"):
                fatal.result()
        assert results(llm) == expected


def resources():
    """Of this process and its workers."""
    processes = ["self", *children()]
    held = {
        kind: sum(len(os.listdir(f"/proc/{pid}/{kind}")) for pid in processes)
        for kind in ("fd", "task")
    }
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in processes)
    return held | {"processes": len(processes), "shared": maps.count("memfd:sluice")}


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20


def test_fifty_kills_under_load_change_no_reply_and_leak_nothing(folder):
    """In a new process, since a heap that other tests have used grows and shrinks by itself."""
    code = f"import test_recovery; test_recovery.survive_fifty_kills({str(folder)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


def survive_fifty_kills(folder):
    prompts = [random_tokens(length) for length in range(20, 180, 20)]
    params = SamplingParams(temperature=2.0, seed=5, max_tokens=20, ignore_eos=True, logprobs=1)
    with LLM(folder, num_speculative_tokens=0) as llm:
        expected = llm.generate(prompts, params)
    choices = random.Random(0)

    def kill_until_noticed(llm, restarts):
        """The victim may be the corpse of the last one, which counts for nothing."""
        with suppress(ProcessLookupError):
            os.kill(choices.choice(sorted(children())), signal.SIGKILL)
        for _ in range(1000):
            if llm._engine.stats().rank_restarts > restarts:
                return True
            time.sleep(0.001)
        return False

    def kill_workers(llm):
        for count in range(50):
            # Every third kill lands while the one before it is being mended.
            eventually(partial(kill_until_noticed, llm, llm._engine.stats().rank_restarts))
            if count % 3 == 0:
                time.sleep(choices.uniform(0.005, 0.02))
                continue
            steps = llm._engine.stats().steps + choices.randrange(1, 10)
            eventually(lambda enough=steps: llm._engine.stats().steps >= enough)

    options = {"ep_size": 4, "tp_size": 2, "threads": 1, "num_speculative_tokens": 2}
    with LLM(folder, **options) as llm, ThreadPoolExecutor(1) as pool:
        assert pool.submit(llm.generate, prompts, params).result() == expected
        held, memory = resources(), resident_mib()
        killing = pool.submit(kill_workers, llm)
        replies = []
        while not killing.done():
            replies.append(llm.generate(prompts, params))
        killing.result()
        assert replies == [expected] * len(replies)
        eventually(lambda: has_recovered(llm, 50))
        assert llm.generate(prompts, params) == expected
        assert {kind: count for kind, count in resources().items() if count > held[kind]} == {}
        assert resident_mib() < memory + 25  # a leak of the queues alone would be 50
