import os
import platform
import subprocess
import sys

import pytest

ROUNDS = 20
COUNT_PAGE_FAULTS = f"""
import resource, sys
from cas_lstm_plugins import processes

def faults_to_fill_a_buffer():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"x" * (40 << 20)  # above the size up to which glibc adapts by itself
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

if sys.argv[1] == "tuned":
    processes.keep_freed_memory()
faults_to_fill_a_buffer()
print(sum(faults_to_fill_a_buffer() for _ in range({ROUNDS})))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="glibc only")
def test_freed_buffers_are_used_again_unless_the_user_has_tuned_the_allocator(pytestconfig):
    def page_faults(mode, **settings):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
        command = [sys.executable, "-c", COUNT_PAGE_FAULTS, mode]
        return int(subprocess.check_output(command, env=environment | settings, cwd=pytestconfig.rootpath))

    at_least = 10 * ROUNDS  # even with pages of 2 MiB, a fresh buffer takes 20 faults
    assert page_faults("untouched") > at_least
    assert page_faults("tuned") < ROUNDS
    assert page_faults("tuned", MALLOC_TRIM_THRESHOLD_="1") > at_least
