"""Check and time the kernel and the Q-model on whatever device JAX finds.

The check is against the same estimators in float64 NumPy. The yardsticks are plain `jit(vmap)`, `torch.compile`
of the same where torch is installed, and reading the inputs once at the device's measured copy bandwidth.
"""

import argparse
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np

import ope_jax as ope
from benchmarks.kernel import GAMMA, SEVEN, make_log, plain, plain_values, stacked
from benchmarks.timing import best, header, once, row
from ope_jax.worlds.linear import linear_policies, linear_world


def check_accuracy(episodes, scores, found):
    """The worst error of two candidates' values and standard errors, relative to the larger of the two."""
    two = jax.tree.map(lambda x: x[:2], scores)
    exact = ope.evaluate(episodes, two, gamma=GAMMA, compile=False).evidence.estimates
    error = max(
        (
            np.abs(getattr(found, field)[name][:2] - getattr(exact, field)[name])
            / np.hypot(exact.value[name], exact.stderr[name])
        ).max()
        for field in ("value", "stderr")
        for name in SEVEN
    )
    assert error < 1e-4, f"float32 on this device is off by {error:.2g}: is a product being rounded to TF32?"
    return error


def copy_bandwidth(array):
    """Bytes read or written a second by an in-place update, which allocates nothing."""
    bump, held = jax.jit(lambda x: x + 1, donate_argnums=0), [jnp.copy(array)]

    def call():
        held[0] = bump(held[0])
        return held[0]

    return 2 * array.nbytes / best(call)[1]


def time_torch(episodes, scores, expected):
    import torch

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        return None
    torch.set_default_device(device)
    arrays = episodes.rewards, episodes.lengths, episodes.behavior_logp, scores.logp, scores.q, scores.v
    tensors = [torch.as_tensor(x, device=device) for x in arrays]
    compiled = torch.compile(
        torch.vmap(lambda *x: plain_values(torch, *x), in_dims=(None, None, None, 0, 0, 0))
    )
    np.testing.assert_allclose(compiled(*tensors).cpu(), expected, rtol=1e-3, atol=1e-3)
    return best(lambda: compiled(*tensors).cpu().numpy())[1]


def time_kernel(shape):
    host = make_log(*shape)
    log = jax.device_put(host)
    size = sum(x.nbytes for x in jax.tree.leaves(log))
    cold, ours = best(lambda: ope.estimate(*log, gamma=GAMMA), 9)
    found = ope.estimate(*log, gamma=GAMMA)
    header(f"{shape}, {size / 1e9:.2g} GB", "ms", "relative to `estimate`")
    times = {
        "`estimate`": ours,
        "reading the inputs once": size / copy_bandwidth(log[1].logp),
        "plain `jit(vmap)`": best(lambda: plain(*log))[1],
        "`evaluate`, from host memory": best(lambda: str(ope.evaluate(*host, gamma=GAMMA)), 3)[1],
    }
    for block in {1, 4, 16, shape[0]} if jax.default_backend() != "cpu" else ():
        times[f"`estimate(block={block})`"] = best(lambda b=block: ope.estimate(*log, gamma=GAMMA, block=b))[
            1
        ]
    times["`torch.compile`"] = time_torch(*host, stacked(found)) if find_spec("torch") else None
    for label, seconds in times.items():
        row(
            label,
            *(("not installed for this device", "") if seconds is None else (1e3 * seconds, seconds / ours)),
        )
    print(f"\nCompiling took {cold - ours:.1f} s. Error against float64: {check_accuracy(*host, found):.1g}.")


def time_fqe(count):
    world = linear_world(0)
    gains = world.gains(np.linspace(0.1, 0.7, count))
    episodes, truth = world.sample(gains[count // 2], 0.8, 2000, 0), world.values(gains, 0.6, GAMMA)
    seconds, report = once(
        lambda: ope.evaluate(episodes, linear_policies(gains, 0.6), gamma=GAMMA, estimators=["dm"])
    )
    error = np.sqrt(np.mean((report.evidence.estimates.value["dm"] - truth) ** 2)) / np.ptp(truth)
    print(
        f"\nFQE for {count} candidates on 40,000 steps: {seconds:.1f} s cold, error {error:.1%} of their spread."
    )


if __name__ == "__main__":
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=(32, 10_000, 100) if on_cpu else (64, 50_000, 100)
    )
    parser.add_argument("--fqe", type=int, default=16 if on_cpu else 256, help="candidates; 0 skips it")
    arguments = parser.parse_args()
    time_kernel(tuple(arguments.shape))
    if arguments.fqe:
        time_fqe(arguments.fqe)
