"""Which host memory stays registered between calls, on the stand-in for libibverbs."""

import os

import numpy as np
import pytest

from tests.support import fake_verbs
from tests.support.fake_verbs import on_stand_ins
from tests.verbs.helpers import MIB, broadcast, group


def registered_by_a_third_call(nodes, weights):
    for _ in range(3):
        before = fake_verbs.counter("host_registrations")
        assert all(report.ok for report in broadcast(nodes, weights))
    return fake_verbs.counter("host_registrations") - before


@pytest.mark.parametrize("hardware", [{}])
@on_stand_ins
def test_resizable_tensors_stay_registered_only_while_checksums_vouch_for_them(hardware):
    import torch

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


@pytest.mark.parametrize("hardware", [{}])
@on_stand_ins
def test_a_failed_node_ends_that_trust_though_no_block_was_sent_twice(hardware):
    import torch

    resizable = [{"w": torch.full([MIB], id)} for id in range(3)]
    with group({}, {}, {}, transport="verbs") as nodes:
        assert registered_by_a_third_call(nodes, resizable) == 0
        with pytest.warns(RuntimeWarning):
            report, *_ = broadcast(nodes, [*resizable[:2], {"w": torch.zeros(1)}])
        assert [node.ok for node in report.nodes] == [True, True, False]
        assert all((node.bytes_received or 0) <= report.bytes for node in report.nodes)
        assert registered_by_a_third_call(nodes, resizable) >= 2
