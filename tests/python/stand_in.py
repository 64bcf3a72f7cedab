"""The stand-in for CANN that tests/ascend/cann builds, as a machine to run on."""

import ctypes
import os
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from sluice import LLM

ROOT = Path(os.environ.get("SLUICE_CANN_STAND_IN", "build/release/cann")).absolute()
LIBRARIES = ROOT / "toolkit" / "lib64"
SOC_NAMES = {"a2": "Ascend910B3", "a3": "Ascend910_9391", "a5": "Ascend950DT_9591"}


class Machine:
    """Sets the environment, which this process and those that it starts then see."""

    def __init__(self, monkeypatch, folder):
        if not LIBRARIES.is_dir():
            pytest.skip("needs the stand-in for CANN: run `make test-python`")
        # This process read LD_LIBRARY_PATH when it started, but a loaded library is found by name.
        for library in LIBRARIES.glob("lib*.so"):
            ctypes.CDLL(library)
        for name in list(os.environ):
            if name.startswith(("ASCEND_", "HCCL_")):
                monkeypatch.delenv(name)
        self._monkeypatch = monkeypatch
        self._log = folder / "cann.log"
        self._log.touch()
        self.set(LD_LIBRARY_PATH=LIBRARIES, CANN_STAND_IN_LOG=self._log)
        self.install("a3")

    def set(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, str(value))

    def install(self, chip, release="9.2", kernels=False):
        """`kernels` are sluice's own, on PTO's simulator."""
        if kernels and not (LIBRARIES / "libsluice_ascend_a2.so").exists():
            pytest.skip("needs PTO's simulator: run `make ascend-check`")
        self.set(
            CANN_STAND_IN_SOC=SOC_NAMES.get(chip, chip),
            CANN_STAND_IN_RELEASE=release,
            CANN_STAND_IN_KERNELS=int(kernels),
        )

    def forget_events(self):
        """All but those that count handles."""
        lines = self._log.read_text().splitlines(keepends=True)
        self._log.write_text("".join(line for line in lines if " live." in line))

    def events(self, process=None):
        """Totals so far; see the stand-in's README."""
        totals = Counter()
        for line in self._log.read_text().splitlines():
            pid, _device, event, amount = line.split()
            if process in (None, int(pid)):
                totals[event] += int(amount)
                totals["allocated"] += event.endswith("memory") and int(amount) > 0
        return totals

    def devices_used(self):
        lines = map(str.split, self._log.read_text().splitlines())
        return {int(device) for _pid, device, event, _amount in lines if event == "aclnnRmsNorm"}

    def assert_nothing_leaked(self):
        """Of this process, since the other ranks are killed rather than closed."""
        held = self.events(os.getpid())
        assert {event: n for event, n in held.items() if event.startswith("live.") and n} == {}

    @contextmanager
    def load(self, folder, **options):
        """A model, whose run must break no rule of CANN's and leak nothing. Events count from
        here on, since the trials at start-up may well be refused."""
        limits = {"max_num_seqs": 4, "max_num_batched_tokens": 256, "max_model_len": 320}
        with LLM(
            folder, device="ascend", threads=1, inter_token_latency_ms=0, **limits | options
        ) as llm:
            self.forget_events()
            yield llm
            events = self.events()
        assert (events["error"], events["dispatched.fp8"]) == (0, 0)
        self.assert_nothing_leaked()
