import subprocess
import sys

PROGRAM = """
import multiprocessing, pathlib
from omni_rollout.diffusion.launching.leftovers import clear_leftovers

lock = multiprocessing.get_context("spawn").Lock()
path = pathlib.Path("/dev/shm", f"sem.{lock._semlock.name[1:]}")
print(path.exists())
clear_leftovers([path])
print(path.exists())
"""


def test_a_semaphore_that_is_still_held_is_removed_and_the_exit_is_quiet():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert (ended.stdout.split(), ended.stderr) == (["True", "False"], "")
