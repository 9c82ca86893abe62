"""Gibbs sampling, data augmentation and an exact slice, each answer beside its exact value."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.random import normal

import jaxmc as mc
from jaxmc.imputation import impute


def show(what, result, fn, exact):
    print(f"  {what:44}{result.mean(fn):10.5f} +- {result.mcse(fn):.5f}   exact {exact:.5f}")


def with_lag(result):
    """The result with each draw paired with the one before it."""
    return result.replace(
        draws=jax.tree.map(lambda x: np.stack([x[:, 1:], x[:, :-1]], -1), result.draws)
    )


print("Three normals with means 10 and correlations rho ** |i - j|, from (1, 1, 1)")


def three_normals(x, rho):
    z = x - 10
    return -(z[0] ** 2 + jnp.sum((z[1:] - rho * z[:-1]) ** 2) / (1 - rho**2)) / 2


def draw_end(key, x, rho):
    return 10 + rho * (x[1] - 10) + jnp.sqrt(1 - rho**2) * normal(key)


def draw_middle(key, x, rho):
    spread = jnp.sqrt((1 - rho**2) / (1 + rho**2))
    return 10 + rho * (x[0] + x[2] - 20) / (1 + rho**2) + spread * normal(key)


sweep = mc.Gibbs(
    {i: mc.Conditional(draw) for i, draw in enumerate([draw_end, draw_middle, draw_end])}
)
for rho in (0.0, 0.99):
    result = mc.sample(0, three_normals, np.ones(3), sweep, args=(rho,), warmup=2000, thin=100)
    show(f"rho = {rho}: mean", result, lambda x: x[0], 10)
    show(f"rho = {rho}: covariance of the ends", result, lambda x: jnp.prod(x[::2] - 10), rho**2)

print("\nA random effect with y = 3 and v = 4: how it is written decides how it mixes")
forms = {
    "Non-centred": (
        lambda p: -(p["z"] ** 2) / 8 - (3 - p["theta"] - p["z"]) ** 2 / 2,
        lambda key, p: 0.8 * (3 - p["theta"]) + 0.8**0.5 * normal(key),
        lambda key, p: 3 - p["z"] + normal(key),
        0.8,
        -4,
    ),
    "Centred": (
        lambda p: -((p["z"] - p["theta"]) ** 2) / 8 - (3 - p["z"]) ** 2 / 2,
        lambda key, p: (12 + p["theta"]) / 5 + 0.8**0.5 * normal(key),
        lambda key, p: p["z"] + 2 * normal(key),
        0.2,
        1,
    ),
}
for name, (logdensity, draw_z, draw_theta, correlation, covariance) in forms.items():
    kernel = mc.Gibbs({"z": mc.Conditional(draw_z), "theta": mc.Conditional(draw_theta)})
    result = with_lag(mc.sample(1, logdensity, {"z": 0.0, "theta": 0.0}, kernel, draws=20_000))
    show(f"{name}: variance of theta", result, lambda p: (p["theta"][0] - 3) ** 2, 5)
    show(f"{name}: autocorrelation", result, lambda p: jnp.prod(p["theta"] - 3) / 5, correlation)
    show(f"{name}: Cov(theta, z)", result, lambda p: (p["theta"][0] - 3) * p["z"][0], covariance)

print("\nTwo normal columns, the second with four gaps")
first = [-1.6, -1.1, -0.7, -0.3, 0.0, 0.2, 0.5, 0.9, 1.2, 1.7, 2.1, 2.4, 2.8, -0.2]
second = [-0.9, -1.3, 0.1, -0.6, 0.5, -0.2, 0.9, 0.3, 1.4, 0.8, *[np.nan] * 4]
result = impute(2, np.column_stack([first, second]), draws=10_000)
show("Mean of the second", result, lambda p: p["mean"][1], 0.429968)
show("Their covariance", result, lambda p: p["covariance"][0, 1], 1.592462)

print("\nExp(2) by exact draws from its slices")
kernel = mc.ExactSlice(lambda key, log_height, x: -log_height / 2 * jax.random.uniform(key))
result = mc.sample(3, lambda x: jnp.where(x > 0, -2 * x, -jnp.inf), 1.0, kernel, draws=20_000)
show("Mean", result, None, 0.5)
show("Autocorrelation", with_lag(result), lambda x: 4 * jnp.prod(x - 0.5), 0.5)
