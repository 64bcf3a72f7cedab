"""`sluice selftest`: this machine's kernels against the reference."""

import platform
from importlib.metadata import version

from sluice import _core
from sluice.cli.flags import DEVICE_FLAGS
from sluice.cli.terminal import die_on_interrupt, print_table, printable
from sluice.errors import DeviceError
from sluice.options import EngineOptions, core_options


@DEVICE_FLAGS.passed_as("engine")
def selftest(*, engine: EngineOptions) -> None:
    """Check every op on this machine's device against the reference."""
    die_on_interrupt()
    report = _core.run_selftest(core_options(engine))
    checks = report.checks
    print(f"sluice {version('sluice')} on {platform.platform()}")
    print(printable(report.facts), end="\n\n")
    print_table(
        (
            (
                check.name,
                "" if check.failure else f"{check.error:.1e}",
                f"{check.limit:.1e}",
                "ok" if check.passed else "FAILED",
            )
            for check in checks
        ),
        header=("Op", "Error", "Limit", "Result"),
    )
    for check in checks:
        if check.failure:
            print(printable(f"\n{check.name}: {check.failure}"), flush=True)
    if failed := sum(not check.passed for check in checks):
        raise DeviceError(f"{failed} of {len(checks)} checks failed on {report.device}")
    print(f"\nAll {len(checks)} checks passed on {report.device}.")
