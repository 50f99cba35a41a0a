"""Which host memory stays registered between calls, on the stand-in for libibverbs."""

import os

import numpy as np
import pytest

from tests.support import fake_verbs
from tests.support.fake_verbs import on_stand_ins
from tests.verbs.helpers import MIB, broadcast, group


@pytest.mark.parametrize("hardware", [{}])
@on_stand_ins
def test_resizable_tensors_stay_registered_only_while_checksums_vouch_for_them(hardware):
    import torch

    def registered_by_a_third_call(nodes, weights):
        for _ in range(3):
            before = fake_verbs.counter("host_registrations")
            assert all(report.ok for report in broadcast(nodes, weights))
        return fake_verbs.counter("host_registrations") - before

    resizable = [{"w": torch.full([MIB], id)} for id in range(2)]
    fixed = [{"w": torch.from_numpy(np.full(MIB, id))} for id in range(2)]
    with group({}, {}, transport="verbs", verify=False) as nodes:
        assert registered_by_a_third_call(nodes, fixed) == 0
        assert registered_by_a_third_call(nodes, resizable) >= 2

    with group({}, {}, transport="verbs") as nodes:
        assert registered_by_a_third_call(nodes, resizable) == 0
        os.environ["FAKE_VERBS_DAMAGE"] = "1"
        with pytest.warns(RuntimeWarning):
            broadcast(nodes, resizable)
        del os.environ["FAKE_VERBS_DAMAGE"]
        assert registered_by_a_third_call(nodes, resizable) >= 2
        assert registered_by_a_third_call(nodes, fixed) == 0
