import sys

import pytest
import torch


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_dtensor_and_ddp_on_two_ranks(python, tmp_path):
    script = f"""
        import torch, two_ranks

        if __name__ == "__main__":
            two_ranks.compile_kernels()
            torch.multiprocessing.spawn(two_ranks.run, ({str(tmp_path / "rendezvous")!r},), 2)
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    printed = python(script, GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")
    assert printed.split()[-1] == "data_parallel"
