import functools
import gc
import os
import re
import sys
from pathlib import Path

import cloudpickle
import pytest
import ray._private.auto_init_hook
import ray.cloudpickle
import torch
import transformers

from tests.support.architectures import save_architecture
from tests.support.models import save_model
from tests.support.startup import sitecustomize

# Forked ranks, Ray actors and subprocesses import the test helpers too.
FOLDERS = [str(Path(__file__).parents[1]), os.path.dirname(sitecustomize.__file__), os.getenv("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, FOLDERS))
os.environ.pop("RAY_ADDRESS", None)  # never join a cluster that the tests did not start
ray._private.auto_init_hook.enable_auto_connect = False  # nor let a stray call start one
transformers.logging.disable_progress_bar()

# There are more processes than cores, so a thread that spins takes time from the one it waits for. OpenMP's threads do
# that, and so do gloo's when they preempt the holder of their lock, which batch scheduling prevents.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.update(RAY_worker_niceness="0")  # its actors would otherwise starve beside the other tests
torch.set_num_threads(1)
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    for item in items:
        if slow.search(item.nodeid):
            item.add_marker(pytest.mark.slow)
        if item.path.parent.name == "rehearsal":
            item.add_marker(pytest.mark.rehearsal)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skip_for_a_package((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skip_for_a_package((yield))


def _no_skip_for_a_package(report):
    """`make install` brings every package but Triton, whose tests `make test-megatron-0.19` runs."""
    if report.skipped and re.search("could not import '(?!triton')", str(report.longrepr).replace("\\", "")):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}. Run `make install`."
    return report


def pytest_collection_finish():
    gc.freeze()  # every worker's shutdown collects garbage, and need not walk the imported modules


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("qwen3")` is the folder of a tiny random checkpoint."""
    return functools.cache(lambda name, **changes: save_model(tmp_path_factory.mktemp(name), name, **changes))


@pytest.fixture(autouse=True)
def _send_test_code_by_value(request):
    """Classes defined in a test module reach other processes as those of a user's main script do."""
    for pickler in (cloudpickle, ray.cloudpickle):
        pickler.register_pickle_by_value(sys.modules[request.module.__name__])


@pytest.fixture(scope="session")
def architecture(tmp_path_factory):
    """`architecture("gpt_oss")` is the folder of a tiny random checkpoint of that `model_type`."""
    return functools.cache(lambda name, **changes: save_architecture(tmp_path_factory.mktemp(name), name, **changes))
