"""Arrays on a mesh's Explicit axes, which is `jax.make_mesh`'s default. Gathers and scans want them Auto."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, PartitionSpec

from ope_jax.core.arrays import PyTree


def explicit_mesh(*trees: PyTree) -> Any:
    """The one that any of the arrays is on, or None."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(trees) if isinstance(x, jax.Array))
    return next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)


def leading_axis(tree: PyTree) -> Any:
    """The Explicit axis that axis 0 is split over, or None."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and x.ndim)
    return next(filter(None, (jax.typeof(x).sharding.spec[0] for x in arrays)), None)


def shards_of(tree: PyTree) -> int | None:
    """Into how many pieces axis 0 is split across devices. None under `jit`, where an array does not say."""
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return None
    return max((len(x) // x.sharding.shard_shape(x.shape)[0] for x in arrays), default=1)


def left_to_compiler(function: Callable[..., PyTree], arguments: tuple, *axes: Any) -> PyTree:
    """`function(*arguments)`, under `jit`. Its results are split over these `axes`."""
    if (mesh := explicit_mesh(arguments)) is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=PartitionSpec(*axes))(*arguments)
