"""The CPU time that a GPU would wait for:  python benchmarks/outside_network.py SCAN.h5

This is all of a reconstruction but the network's runs. It uses only documented names, so any release can run it.
"""

import sys
import time

from onnxruntime import InferenceSession

from flowinfer.runtime import reconstruct

network_s: list[float] = []
plain_run = InferenceSession.run


def timed_run(*arguments: object) -> object:
    """Time one run. With at least as many tiles as cores, it has no thread but the caller's."""
    started = time.thread_time()
    outputs = plain_run(*arguments)
    network_s.append(time.thread_time() - started)
    return outputs


if __name__ == "__main__":
    InferenceSession.run = timed_run
    reconstruct(sys.argv[1])  # A server has loaded its model, too.
    network_s.clear()
    started = time.process_time()
    reconstruct(sys.argv[1])
    print(
        f"{time.process_time() - started - sum(network_s):.2f} core-s outside the network, {sum(network_s):.2f} in it"
    )
