import gc
import multiprocessing
import os
import signal
import sys

import pytest
import torch
from hypothesis import settings

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "ORT_DISABLE_TELEMETRY": "1",
}
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_collection_finish():
    # The libraries have made a million lasting objects, which every search for garbage would visit.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _own_folder_and_one_thread(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.manual_seed(0)
    # Set first, so that a command that sets it is undone too.
    monkeypatch.setenv("VOLTRL_REGISTRY", "")
    monkeypatch.setenv("PYTHONSAFEPATH", "")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "wandb-data"))


@pytest.fixture(autouse=True)
def _no_vector_outlives_its_test():
    """Later tests check that no child process is left, whichever tests have run before them."""
    yield
    for child in multiprocessing.active_children():
        if "AsyncVectorEnv" in child.name:
            child.kill()
            child.join()
