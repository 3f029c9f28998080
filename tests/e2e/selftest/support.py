import json
import os
import subprocess
import sys


def selftest(tmp_path, *arguments, **environment):
    """The exit status, the report, and its checks by name."""
    command = [sys.executable, "-m", "omni_rollout", "selftest", "--json", tmp_path / "report.json", *arguments]
    ended = subprocess.run(command, env=os.environ | environment)
    report = json.loads((tmp_path / "report.json").read_text())
    return ended.returncode, report, {check["check"]: check for check in report["checks"]}
