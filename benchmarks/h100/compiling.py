"""XLA's own GPU compiler, aimed at H100s that need not be there. It needs the package jax-cuda13-plugin."""

from contextlib import contextmanager
from unittest.mock import patch

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.h100.hlo import count

H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84942979072
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }  runtime_version { major: 13 }
"""


def like(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@contextmanager
def as_accelerator(devices=1):
    """The package then takes the branches that it would on GPUs."""
    with patch("jax.default_backend", return_value="gpu"), patch("jax.device_count", return_value=devices):
        yield


def compiled_for(function, arguments, devices=1, axes=None):
    """Its launches, and the bytes of its input. Each of `axes` names the axis of an argument that is split."""
    found = topologies.get_topology_desc(platform="cuda", target_config=H100, topology=f"1x1x{devices}")
    mesh = Mesh(found.devices, ("x",))

    def placed(tree, axis):
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "x")
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), tree
        )

    arguments = list(map(placed, arguments, axes or [None] * len(arguments)))
    with as_accelerator(devices):
        hlo = jax.jit(function).lower(*arguments).compile().as_text()
    return count(hlo), sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arguments))
