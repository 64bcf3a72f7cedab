"""A job's requests and results on disk, so that it can resume and needs little memory."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from sluice.batch.lines import Line
from sluice.errors import Error

_TABLES = """
    CREATE TABLE IF NOT EXISTS job (input TEXT, settings TEXT);
    CREATE TABLE IF NOT EXISTS requests (
        number INTEGER PRIMARY KEY, custom_id TEXT UNIQUE, url TEXT, prefix BLOB, body TEXT
    );
    CREATE INDEX IF NOT EXISTS by_prefix ON requests (prefix);
    CREATE TABLE IF NOT EXISTS results (number INTEGER PRIMARY KEY, failed INTEGER, text TEXT);
"""


class Journal:
    """It lies beside the output until that is written. Only one process can have it open."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self.path = output.with_name(output.name + ".partial")
        self._database = sqlite3.connect(self.path, timeout=0)
        for setting in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = NORMAL"):
            self._database.execute(f"PRAGMA {setting}")
        self._database.executescript(_TABLES)
        self._is_finished = False
        self.total = 0

    def close(self) -> None:
        """It is kept only if it holds an answer that the output does not."""
        is_wanted = not self._is_finished and self._has_answers()
        self._database.close()
        if not is_wanted:
            self.path.unlink(missing_ok=True)

    def begin(self, lines: Iterable[Line], settings: str) -> None:
        """Takes the input, or checks that it is that of the job to be resumed."""
        earlier = self._database.execute("SELECT * FROM job").fetchone()
        digest = hashlib.sha256()
        with self._database:
            if earlier and not self._has_answers():
                earlier = None
                for table in ("job", "requests", "results"):
                    self._database.execute(f"DELETE FROM {table}")
            for line in lines:
                digest.update(ascii(line).encode())
                self.total += 1
                if earlier is None:
                    self._add(line)
            if earlier is None:
                self._database.execute(
                    "INSERT INTO job VALUES (?, ?)", (digest.hexdigest(), settings)
                )
            elif earlier != (digest.hexdigest(), settings):
                other = (
                    "another input" if earlier[1] == settings else f"other settings, {earlier[1]}"
                )
                raise Error(
                    f"{self.path} holds a job with {other}; resume that, or delete the file"
                )

    def pending(self) -> Iterator[Line]:
        """Those that share a prefix come together."""
        query = """SELECT number, custom_id, url, body FROM requests INDEXED BY by_prefix
            WHERE number NOT IN (SELECT number FROM results) ORDER BY prefix"""
        for number, custom_id, url, body in self._database.execute(query):
            yield Line(number, custom_id, url, json.loads(body))

    def record(self, line: Line, text: str, *, failed: bool) -> None:
        with self._database:
            self._insert_result(line, text, failed)

    def counts(self) -> tuple[int, int]:
        """The lines that are done, and those of them that failed."""
        done, failed = self._database.execute(
            "SELECT count(*), total(failed) FROM results"
        ).fetchone()
        return done, int(failed)

    def first_error(self) -> str:
        query = "SELECT text FROM results WHERE failed ORDER BY number"
        return str(json.loads(self._database.execute(query).fetchone()[0])["error"]["message"])

    def finish(self) -> None:
        """Writes the whole output, in the order of the input."""
        draft = self.path.with_suffix(".writing")
        try:
            with draft.open("w", encoding="ascii") as file:
                for (text,) in self._database.execute("SELECT text FROM results ORDER BY number"):
                    file.write(text + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._output)
        finally:
            draft.unlink(missing_ok=True)
        self._is_finished = True

    def _has_answers(self) -> bool:
        done, failed = self.counts()
        return done > failed

    def _add(self, line: Line) -> None:
        if not line.problem:
            row = line.number, line.custom_id, line.url, line.prefix_key(), json.dumps(line.body)
            try:
                self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?)", row)
            except sqlite3.IntegrityError:
                line.problem = "an earlier line has the same custom_id"
        if line.problem:
            self._insert_result(line, line.output(), failed=True)

    def _insert_result(self, line: Line, text: str, failed: bool) -> None:
        self._database.execute("INSERT INTO results VALUES (?, ?, ?)", (line.number, failed, text))
