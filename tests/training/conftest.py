import signal

import pytest
import torch

from snaplaunch.client import STOP_SIGNALS


@pytest.fixture(autouse=True)
def _own_signal_handlers():
    """A session in this process leaves its handlers behind."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, torch's threads spend their time waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
