"""What sluice does to the process that hosts it: imports, memory and signals."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from synthetic.configs import tiny_config
from synthetic.storage import write_hollow_model
from terminal import Terminal

ONLY_THE_CORE_DEPENDENCIES = """
import sys

class Gate:
    allowed = {"sluice", "numpy", "tokenizers", "jinja2", "markupsafe", *sys.stdlib_module_names}

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] not in self.allowed:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Gate())
import sluice
llm = sluice.LLM(sys.argv[1])
[result] = llm.chat([{"role": "user", "content": "hi"}], sluice.SamplingParams(max_tokens=3))
print(llm.logits(result.prompt).ndim)
"""

PEAK_MEMORY = """
import json, re, sys
import sluice
with sluice.LLM(sys.argv[1], quantize=sys.argv[2], max_num_seqs=1) as llm:
    llm.generate([list(range(64))], sluice.SamplingParams(max_tokens=2))
    peak_kib = re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]
    print(json.dumps(llm.plan["memory"] | {"peak_bytes": 1024 * int(peak_kib)}))
"""

MEMORY_GROWTH = """
import json, re, sys
import sluice
from sluice import _core

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

options, params = _core.EngineOptions(), _core.SamplingParams()
options.cache_memory, options.max_num_seqs, options.max_num_batched_tokens = "32MiB", 2, 64
engine = _core.Engine(sys.argv[1], options, lambda done, total: None)
plan = json.loads(engine.plan_json())
before = resident("VmRSS")
if sys.argv[2] == "fill":
    params.max_tokens = 1
    prompts = [[page % 100, page // 100] for page in range(plan["limits"]["kv_pages"])]
    stream = engine.submit([_core.Request(prompt, params) for prompt in prompts])
    while engine.stats().generated_tokens < len(prompts):
        stream.next(1.0)
else:
    params.logprobs, params.ignore_eos = 20, True
    stream = engine.submit([_core.Request([1, 2], params) for _ in range(1024)])
    while engine.stats().generated_tokens < 600:
        stream.next(1.0)
print(json.dumps(plan["memory"] | {"growth": resident("VmHWM") - before}))
"""

INTERRUPTED_LOGITS = """
import signal, sys
import sluice
llm = sluice.LLM(sys.argv[1])
tokens = [1] * 500_000  # hours of work
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.alarm(1)
try:
    llm.logits(tokens)
except KeyboardInterrupt:
    print(len(llm.generate([1], sluice.SamplingParams(max_tokens=2))[0].outputs[0].token_ids))
"""


def run_python(*arguments):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """1.7 GB, with half of it in two tensors, so that a second copy of any part would show."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"vocab_size": 210_000, "hidden_size": 1024, "num_experts": 68}
    write_hollow_model(folder, tiny_config(**sizes, moe_intermediate_size=512))
    return folder


def test_needs_only_numpy_tokenizers_and_jinja2(model):
    assert run_python("-c", ONLY_THE_CORE_DEPENDENCIES, model) == "2\n"


@pytest.mark.parametrize("quantize", ["none", "w8a8"])
def test_peak_memory(large_model, quantize):
    memory = json.loads(run_python("-c", PEAK_MEMORY, large_model, quantize))
    print(memory)
    stored = (large_model / "model.safetensors").stat().st_size
    resident = stored if quantize == "none" else stored / 2
    assert memory["weight_bytes"] == pytest.approx(resident, rel=0.02)
    caches = memory["kv_cache_bytes"] + memory["state_bytes"]
    assert memory["peak_bytes"] <= 1.15 * resident + caches + 400e6


@pytest.mark.parametrize("head_dim", [8, 80])
def test_a_full_cache_stays_within_the_plan(make_model, head_dim):
    config = tiny_config(head_dim=head_dim, num_attention_heads=8, num_key_value_heads=8)
    memory = json.loads(run_python("-c", MEMORY_GROWTH, make_model(config), "fill"))
    huge_pages = 3 << 21  # each pool may end in one that it only partly uses
    assert memory["kv_cache_bytes"] / 2 < memory["growth"]
    assert memory["growth"] < memory["total_bytes"] - memory["weight_bytes"] + huge_pages


def test_queued_requests_touch_no_memory_for_tokens_to_come(make_model):
    folder = make_model(tiny_config(max_position_embeddings=1 << 16))
    memory = json.loads(run_python("-c", MEMORY_GROWTH, folder, "queue"))
    assert memory["growth"] < 64 << 20  # their logprobs could come to 10 GiB


def test_interrupting_a_load(large_model):
    load = "import sluice, sys; sluice.LLM(sys.argv[1], quantize='w8a8'); print('finished')"
    with Terminal("-c", load, large_model) as terminal:
        terminal.read_until("Loading")
        terminal.type("\x03")
        _, output = terminal.wait()
    assert "KeyboardInterrupt" in output
    assert "finished\r\n" not in output


def test_interrupting_logits(make_model):
    folder = make_model(tiny_config(max_position_embeddings=1 << 20))
    assert run_python("-c", INTERRUPTED_LOGITS, folder) == "2\n"


@pytest.mark.parametrize(
    "example", sorted(Path(__file__).parents[2].glob("examples/python/*.py")), ids=lambda p: p.name
)
def test_example(model, example):
    assert run_python(example, model).strip()
