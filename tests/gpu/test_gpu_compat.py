"""FaaScale's five calls on bare GPU addresses."""

import asyncio
import json
import subprocess
import sys

import numpy as np

from rdmap2p.compat import rdmc_wrapper as rdmc
from tests.support.device_array import DeviceArray
from tests.support.fake_cuda import on_both_drivers
from tests.support.groups import free_port

COUNT = 400_001
OWNER = f"""
import json, sys
import numpy as np
from rdmap2p.compat import rdmc_wrapper as rdmc
from tests.support.device_array import DeviceArray

assert rdmc.wrapper_initialize(dict.fromkeys([0, 1], ("127.0.0.1", int(sys.argv[1]))), 1)
assert rdmc.wrapper_create_group([0, 1])
data = DeviceArray(np.arange({COUNT}), offset=512)
assert rdmc.wrapper_register_memory(data.address, data.nbytes)
print(json.dumps(rdmc.wrapper_get_mr_info_cuda_memory(data.address)), flush=True)
sys.stdin.read()
"""


@on_both_drivers
def test_a_read_goes_from_gpu_to_gpu():
    port, array = free_port(), DeviceArray(np.zeros(COUNT, int))

    async def read(remote):
        local, event = rdmc.wrapper_get_mr_info_cuda_memory(array.address), asyncio.Event()
        future = rdmc.wrapper_p2p_read_async(local, remote, 1, event, asyncio.get_running_loop())
        await asyncio.wrap_future(future)
        await event.wait()

    command = [sys.executable, "-c", OWNER, str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert rdmc.wrapper_initialize(dict.fromkeys([0, 1], ("127.0.0.1", port)), 0)
        assert rdmc.wrapper_create_group([0, 1])
        assert rdmc.wrapper_register_memory(array.address, array.nbytes)
        asyncio.run(read(json.loads(owner.stdout.readline())))
    assert np.array_equal(array.numpy(), np.arange(COUNT))
