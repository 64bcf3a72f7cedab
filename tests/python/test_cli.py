"""The `sluice` command, in a pipe and on a terminal."""

import json
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import fields

import pytest

from sluice import LLM, SamplingParams
from sluice.cli.flags import ENGINE_FLAGS, PLAN_FLAGS, SAMPLING_FLAGS
from sluice.cli.terminal import printable
from sluice.options import EngineOptions
from synthetic.configs import tiny_config
from synthetic.storage import edit_json
from synthetic.vision import picture
from terminal import Terminal

GREEDY_FLAGS = ["--temperature", "0", "--max-tokens", "30"]
GREEDY = SamplingParams(temperature=0, max_tokens=30)
PROMPT = "\x1b[?2004h"  # the editor is ready, and asks for pastes to be marked
CTRL_C, CTRL_D = "\x03", "\x04"


def user(content):
    return {"role": "user", "content": content}


def answer(llm, *messages, params=GREEDY, **variables):
    return llm.chat(messages, params, chat_template_kwargs=variables)[0].outputs[0].text


@pytest.fixture(scope="module")
def long_model(make_model):
    return make_model(tiny_config(max_position_embeddings=1 << 20))


def test_every_option_has_a_flag_unless_only_a_program_could_use_it():
    assert EngineOptions.__annotations__.keys() ^ PLAN_FLAGS.flags == {"max_queued_requests"}
    assert {field.name for field in fields(SamplingParams)} ^ SAMPLING_FLAGS.flags.keys() == {
        "logit_bias",
        "logprobs",
        "prompt_logprobs",
        "n",
        "structured_outputs",
        "thinking_token_budget",
    }


def test_help_and_version(cli):
    assert re.fullmatch(r"sluice \d+\.\d+\.\d+\n", cli("--version").stdout)
    assert all(name in cli("--help").stdout for name in ("run", "plan", "bench", "selftest"))
    narrow = cli("serve", "-h", env={"COLUMNS": "40"}).stdout
    assert all(f"--{name.replace('_', '-')}" in narrow for name in ENGINE_FLAGS.flags)
    assert "--no-ignore-eos" in narrow


class TestRun:
    def test_answers(self, cli, model, llm):
        result = cli(
            "run", model, "hi [/bold]", "--system", "Be brief.", "--thinking", *GREEDY_FLAGS
        )
        system = {"role": "system", "content": "Be brief."}
        assert result.stdout == answer(llm, system, user("hi [/bold]"), enable_thinking=True) + "\n"
        assert (result.returncode, "cut off" in result.stderr) == (0, True)

    def test_sampling_flags(self, cli, model, llm):
        params = SamplingParams(temperature=1.5, top_k=9, seed=4, max_tokens=200, stop=["a", "b"])
        flags = "--temperature 1.5 --top-k 9 --seed 4 --max-tokens 200 --stop a --stop b"
        result = cli("run", model, "hi", *flags.split())
        assert result.stdout == answer(llm, user("hi"), params=params) + "\n"

    @pytest.mark.parametrize("saved", ["two\nlines", "\ufefftwo\r\nlines"], ids=["unix", "windows"])
    def test_raw_prompt_from_standard_input(self, cli, model, llm, saved):
        result = cli("run", model, "-", "--raw", *GREEDY_FLAGS, stdin=saved)
        assert result.stdout == llm.generate("two\nlines", GREEDY)[0].outputs[0].text + "\n"

    def test_piped_text_follows_the_prompt(self, cli, model, llm):
        result = cli("run", model, "Explain:", "--show-speed", *GREEDY_FLAGS, stdin="a\r\nb")
        assert result.stdout == answer(llm, user("Explain:\n\na\nb")) + "\n"
        assert "(30 tokens, first after" in result.stderr

    def test_an_image(self, cli, vision_model, tmp_path):
        picture(40, 30).save(file := tmp_path / "my photo.JPG")
        parts = [{"type": "image", "image": file}, {"type": "text", "text": "hi"}]
        with LLM(vision_model) as llm:
            expected = answer(llm, user(parts))
        assert (
            cli("run", vision_model, "hi", "--image", file, *GREEDY_FLAGS).stdout == expected + "\n"
        )

    def test_chat_remembers_until_cleared(self, cli, model, llm):
        first = answer(llm, user("one"))
        second = answer(llm, user("one"), {"role": "assistant", "content": first}, user("two"))
        result = cli("run", model, *GREEDY_FLAGS, stdin="one\n\ntwo\n/clear\none\n")
        assert (result.returncode, result.stdout) == (0, f"{first}\n{second}\n{first}\n")

    def test_output_that_the_locale_cannot_show(self, cli, model, llm):
        result = cli("run", model, "hi", *GREEDY_FLAGS, env={"PYTHONIOENCODING": "ascii"})
        assert result.stdout == answer(llm, user("hi")).encode("ascii", "replace").decode() + "\n"

    def test_a_closed_pipe_ends_it_quietly(self, long_model):
        command = [sys.executable, "-m", "sluice", "run", long_model, "hi", "--ignore-eos"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            process.stdout.read(1)
            process.stdout.close()
            assert process.stderr.read() == b""


class TestTerminal:
    def test_generated_text_cannot_drive_it(self, model, llm):
        def escapes(seed):
            params = SamplingParams(temperature=9, seed=seed, max_tokens=450, ignore_eos=True)
            return "\x1b" in answer(llm, user("hi"), params=params)

        seed = next(filter(escapes, range(20)))  # the text depends on the instruction set
        flags = f"--temperature 9 --seed {seed} --max-tokens 450 --ignore-eos"
        with Terminal("-m", "sluice", "run", model, "hi", *flags.split()) as terminal:
            terminal.read_until("Loading")
            shown = terminal.read_until("(cut off").removesuffix("\x1b[2m")
        assert r"\x1b" in shown
        assert not re.search("[\0-\b\v\f\x0e-\x1f]", shown)

    def test_chat_survives_an_interrupt(self, long_model):
        with Terminal("-m", "sluice", "run", long_model, "--ignore-eos") as terminal:
            terminal.read_until(PROMPT)
            terminal.type("hi\r")
            terminal.read_until("\ufffd")
            terminal.type(CTRL_C)
            terminal.read_until("left out")
            terminal.read_until(PROMPT)
            terminal.type(CTRL_D)
            assert terminal.wait()[0] == 0

    def test_chat_survives_a_prompt_that_is_too_long(self, model):
        with Terminal("-m", "sluice", "run", model, "--max-model-len", "40") as terminal:
            for line, reply in [("x" * 50, "The context is full. /clear"), ("hi", "cut off")]:
                terminal.read_until(PROMPT)
                terminal.type(line + "\r")
                terminal.read_until(reply)

    def test_a_paste_is_one_message_which_the_history_recalls(self, model, llm):
        flags = ["--temperature", "0", "--max-tokens", "12"]
        expected = printable(
            answer(
                llm, user("a\n  b\n\n/clear"), params=SamplingParams(temperature=0, max_tokens=12)
            )
        )
        with Terminal("-m", "sluice", "run", model, *flags) as terminal:
            for keys, shown in [
                ("\x1b[200~a\r  b\r\r/clear\x1b[201~\r", expected.replace("\n", "\r\n") + "\r\n"),
                ("/clear\r", "\n"),
                ("/help\r", "/undo"),
            ]:
                terminal.read_until(PROMPT)
                terminal.type(keys)
                terminal.read_until(shown)
            terminal.read_until(PROMPT)
            terminal.read_until(">>>")
            for recalled in ("/help", "clear", "b"):
                terminal.type("\x1b[A")
                terminal.read_until(recalled)
            terminal.type("\r")
            terminal.read_until(expected.replace("\n", "\r\n"))
            terminal.read_until(PROMPT)
            terminal.type("/exit\r")
            assert terminal.wait()[0] == 0

    def test_interrupting_an_answer(self, long_model):
        with Terminal("-m", "sluice", "run", long_model, "hi", "--ignore-eos") as terminal:
            terminal.read_until("\ufffd")
            terminal.type(CTRL_C)
            status, output = terminal.wait()
        assert (status, "Traceback" in output) == (130, False)

    def test_interrupting_a_benchmark(self, model):
        with Terminal(
            "-m", "sluice", "bench", model, "--prefill", "400", "--repeat", "1000"
        ) as terminal:
            terminal.read_until("Loading")
            terminal.type(CTRL_C)
            assert terminal.wait()[0] == -signal.SIGINT


class TestPlan:
    def test_json_is_the_plan_of_the_api(self, cli, model, llm):
        plan, expected = json.loads(cli("plan", model, "--json").stdout), llm.plan
        del plan["memory"]["available_bytes"], expected["memory"]["available_bytes"]
        assert plan == expected

    def test_flags_may_be_spelled_as_for_vllm(self, cli, model):
        flags = "--max_model_len=0.1k --max_num_batched_tokens 1K --disable-prefix-caching --json"
        limits = json.loads(cli("plan", model, *flags.split()).stdout)["limits"]
        assert (limits["max_model_len"], limits["max_num_batched_tokens"]) == (100, 1024)
        assert limits["enable_prefix_caching"] is False

    def test_table_gives_every_reason(self, cli, model):
        flags = ["--quantize", "w8a8", "--max-num-seqs", "3"]
        table = cli("plan", model, *flags, env={"COLUMNS": "400"}).stdout
        assert re.search(r"limits.max_num_seqs +3 ", table)
        for reason in json.loads(cli("plan", model, *flags, "--json").stdout)["reasons"].values():
            assert reason in table

    def test_estimate_says_so(self, cli, model, tmp_path):
        shutil.copy(model / "config.json", tmp_path)
        assert "estimate" in cli("plan", tmp_path).stdout


class TestBench:
    WORK = ("--prefill", "20", "--decode", "4", "--batch", "2", "--depth", "5", "--repeat", "1")

    def test_json(self, cli, model):
        result = json.loads(cli("bench", model, *self.WORK, "--json").stdout)
        assert [result[key] for key in ("prefill", "decode", "batch", "depth")] == [20, 4, 2, 5]
        assert min(result["prefill_tok_s"], result["decode_tok_s"], result["peak_rss_bytes"]) > 0
        assert 3 <= result["decode_experts_hit"] <= 6

    def test_table_for_a_dense_model(self, cli, make_model):
        table = cli("bench", make_model(tiny_config("llama")), *self.WORK, "--prefill", "0").stdout
        assert re.search(r"decode +4 steps x 2 at depth 5 .*\d%", table)
        assert "prefill" not in table


def test_selftest(cli, isa):
    result = cli("selftest")
    assert result.returncode == 0
    assert re.search(rf"All \d+ checks passed on .*{isa}", result.stdout)


class TestErrors:
    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            (["run", "MODEL", ""], "empty"),
            (["run", "MODEL", "x" * 600], "509"),
            (["run", "MODEL", "caf\udce9"], "Unicode"),
            (["run", "MODEL", "hi", "--top-p", "7"], "top_p"),
            (["run", "MODEL", "--raw"], "--raw"),
            (["run", "./no/such/folder", "hi"], "no/such/folder"),
            (["plan", "MODEL", "--quantize", "w3"], "w3"),
            (["bench"], "MODEL or --shape"),
            (["bench", "--shape", "cube"], "cube"),
            (["bench", "MODEL", "--layers", "2"], "--layers"),
            (["selftest", "--device", "abacus"], "abacus"),
        ],
    )
    def test_one_message(self, cli, model, arguments, cause):
        result = cli(*(model if argument == "MODEL" else argument for argument in arguments))
        assert (result.returncode, result.stdout) == (1, "")
        [message] = result.stderr.splitlines()
        assert cause in message

    def test_quoted_text_stays_text(self, cli, make_model):
        folder = make_model()
        edit_json(folder / "config.json", model_type="[/red] :smile: [link=x]")
        assert "[/red] :smile: [link=x]" in cli("plan", folder).stderr
        for arguments in (["--quantize", "\x1b[2J"], ["--threads", "\x1b[2J"], ["--\x1b[2J"]):
            result = cli("plan", make_model(), *arguments)
            assert result.returncode != 0
            assert "\x1b" not in result.stderr
