"""Run by test_sharding.py in processes of their own: devices must be set up before JAX starts."""

import sys

import jax

PROCESS, PROCESSES, PORT = map(int, sys.argv[1:])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
if PROCESSES > 1:
    address = f"127.0.0.1:{PORT}"
    jax.distributed.initialize(
        address, PROCESSES, PROCESS, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

import re  # noqa: E402

import numpy as np  # noqa: E402
from jax.sharding import AxisType, NamedSharding, PartitionSpec  # noqa: E402

import ope_jax as ope  # noqa: E402
from benchmarks.features import candidates_as  # noqa: E402
from tests.evaluation.test_evaluate import batches, exact, skewed_log  # noqa: E402
from tests.pure.test_estimate import assert_same  # noqa: E402
from tests.reference import random_log  # noqa: E402

DEVICES = jax.device_count()


def place(tree, mesh, *axes):
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree)


def check_pure(over, axis_type):
    episodes, scores = log = random_log(0, 1000, 7, candidates=8, weighted=True)
    mesh = jax.make_mesh((DEVICES,), ("x",), axis_types=(axis_type,))
    if over == "episodes":
        placed, block = (place(episodes, mesh, "x"), place(scores, mesh, None, "x")), 1
    else:
        placed, block = (place(episodes, mesh), place(scores, mesh, "x")), DEVICES
    everywhere = NamedSharding(mesh, PartitionSpec())
    call = (
        jax.jit(lambda *x: ope.estimate(*x, gamma=0.9, block=block), out_shardings=everywhere)
        .lower(*placed)
        .compile()
    )
    assert_same(jax.tree.map(lambda x: x.addressable_data(0), call(*placed)), exact(*log), 1e-5)
    assert_only_sums_travel(call)


def assert_only_sums_travel(call):
    collectives = r"= \w+\[([\d,]*)\]\S* (?:all-gather|all-to-all|all-reduce|collective-permute)"
    for shape in re.findall(collectives, call.as_text()):
        assert np.prod([int(n) for n in shape.split(",") if n]) < 250, f"the log travels: {shape}"


def check_score():
    episodes, policies = log = candidates_as("Policies", 4, 1000, 7)
    mesh = jax.make_mesh((DEVICES,), ("x",), axis_types=(AxisType.Auto,))
    for ours, theirs in (("x",), ()), ((), ("x",)):
        placed = place(episodes, mesh, *ours), place(policies, mesh, *theirs)
        call = jax.jit(ope.score).lower(*placed).compile()
        np.testing.assert_allclose(call(*placed).logp, ope.score(*log).logp, atol=1e-5)
        assert_only_sums_travel(call)


def check_evaluate():
    log = skewed_log(0, ["weights", "unfinished", "clusters"])
    own = batches(*log, 100)[PROCESS::PROCESSES]
    report = ope.evaluate(own, gamma=0.9, all_hosts=PROCESSES > 1, bootstrap=20)
    whole = ope.evaluate(*log, gamma=0.9, bootstrap=20)
    assert_same(report.evidence.estimates, exact(*log), 1e-5)
    np.testing.assert_allclose(*(x.evidence.factor @ x.evidence.factor.T for x in (report, whole)), 1e-5)
    np.testing.assert_allclose(
        report.evidence.bootstrap["wdr"][0].bca, whole.evidence.bootstrap["wdr"][0].bca, 1e-5
    )


check_pure("episodes", AxisType.Auto)
check_pure("candidates", AxisType.Auto)
check_evaluate()
if PROCESSES == 1:
    check_score()
    check_pure("episodes", AxisType.Explicit)
    check_pure("candidates", AxisType.Explicit)
    log = random_log(1, 200, 7, candidates=4)
    assert_same(ope.evaluate(*log, gamma=0.9, compile=True).evidence.estimates, exact(*log), 1e-5)
