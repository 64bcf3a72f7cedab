"""`sluice run-batch`."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import jsonschema
import pytest

from server.harness import eventually
from sluice import Error, SamplingParams
from sluice.batch.journal import Journal
from sluice.batch.lines import Line, read_lines
from test_offline import SCHEMA

FLAGS = ["--seed", 1, "--temperature", 1, "--threads", 1]


def request(name, **body):
    body = {
        "model": "gpt-4o",
        "messages": [{"role": "user", "content": name}],
        "max_tokens": 9,
    } | body
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}
    )


def results(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_a_bad_line_fails_alone(cli, model, llm, tmp_path):
    plain = {
        "custom_id": "plain",
        "url": "/v1/completions",
        "body": {"prompt": "é", "temperature": 0},
    }
    lines = [
        request("first", temperature=0, stream=True).encode(),
        b"",
        b"{not json",
        b'{"custom_id": "caf\xe9"}',
        request("first").encode(),
        request("hot", temperature=9).encode(),
        request("other").replace("chat/completions", "embeddings").encode(),
        json.dumps(plain, ensure_ascii=False).encode(),
    ]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    finished = cli("run-batch", model, "-i", source, "-o", out)
    assert (finished.returncode, finished.stderr.count("5 failed, first line 3")) == (0, 1)
    first, *bad, last = results(out)
    causes = {
        3: "not valid JSON",
        4: "not UTF-8",
        5: "same custom_id",
        6: "temperature",
        7: "url must be",
    }
    for result, (number, cause) in zip(bad, causes.items(), strict=True):
        assert result["error"]["message"].startswith(f"line {number}: ")
        assert cause in result["error"]["message"]
    [chat] = llm.chat(
        [{"role": "user", "content": "first"}], SamplingParams(temperature=0, max_tokens=9)
    )
    assert first["response"]["body"]["choices"][0]["message"]["content"] == chat.outputs[0].content
    [text] = llm.generate("é", SamplingParams(temperature=0, max_tokens=16))
    assert last["response"]["body"]["choices"][0]["text"] == text.outputs[0].text
    assert sorted(tmp_path.iterdir()) == [source, out]


def test_a_job_that_is_killed_twice_gives_the_same_lines(cli, model, tmp_path):
    source, out, calm = (tmp_path / f"{name}.jsonl" for name in ("in", "out", "calm"))
    fields = {
        "structured_outputs": {"json": SCHEMA},
        "max_tokens": 200,
        "logit_bias": {"299": -100},
    }
    source.write_text("\n".join(request(f"item {i}", **fields) for i in range(150)))
    arguments = ["run-batch", model, "-i", source, *FLAGS, "--max-num-seqs", 2, "-o"]
    log = tmp_path / "out.jsonl.partial-wal"
    for _ in range(2):
        with subprocess.Popen([sys.executable, "-m", "sluice", *map(str, arguments), out]) as job:
            eventually(lambda: log.exists() and log.read_bytes().count(b"status_code") > 30)
            job.kill()
        assert not out.exists()
        with closing(sqlite3.connect(tmp_path / "out.jsonl.partial")) as database:
            assert 0 < database.execute("SELECT count(*) FROM results").fetchone()[0] < 150

    refused = cli(*arguments, out, "--quantize", "w8a8")
    assert (refused.returncode, "other settings" in refused.stderr) == (1, True)
    assert "Resuming after" in cli(*arguments, out).stderr
    cli(*arguments, calm)
    answers = [
        [(r["custom_id"], r["response"]["body"]["choices"]) for r in results(path)]
        for path in (out, calm)
    ]
    assert answers[0] == answers[1]
    assert [name for name, _ in answers[0]] == [f"item {i}" for i in range(150)]
    for _, [choice] in answers[0]:
        if choice["finish_reason"] != "length":
            jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


def test_requests_that_share_a_prefix_run_together(tmp_path):
    def line(number):
        prompt = "rules " * 900 + f"document {number % 3} " * 50 + f"question {number}"
        return Line(number, str(number), "/v1/completions", {"prompt": prompt})

    with closing(Journal(tmp_path / "out")) as journal:
        journal.begin(map(line, range(30)), "")
        documents = [pending.number % 3 for pending in journal.pending()]
    assert documents == sorted(documents, key=documents.index)


def test_a_journal_serves_one_input_and_one_process(tmp_path):
    (source := tmp_path / "in").write_text(request("a") + "\n" + request("b"))
    with closing(Journal(tmp_path / "out")) as journal:
        journal.begin(read_lines(source), "")
        journal.record(next(journal.pending()), "{}", failed=False)
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            Journal(tmp_path / "out")
    source.write_text(request("a") + "\n" + request("c"))
    with closing(Journal(tmp_path / "out")) as journal, pytest.raises(Error, match="another input"):
        journal.begin(read_lines(source), "")


@pytest.mark.parametrize(
    ("content", "out", "cause"),
    [
        (
            request("a").encode("utf-16"),
            "out",
            "holds no request in OpenAI's batch format; line 1: it is not UTF-8",
        ),
        (request("a").encode(), "in", "would overwrite the input"),
    ],
    ids=["utf-16", "one file"],
)
def test_a_job_that_cannot_begin_leaves_nothing(cli, model, tmp_path, content, out, cause):
    (source := tmp_path / "in").write_bytes(content)
    assert cause in cli("run-batch", model, "-i", source, "-o", tmp_path / out).stderr
    assert (list(tmp_path.iterdir()), source.read_bytes()) == ([source], content)
