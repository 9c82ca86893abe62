"""Exact draws by accepting or rejecting candidates under an envelope."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, blank_unless, select
from jaxmc.core.checks import count
from jaxmc.core.lockstep import any_chain
from jaxmc.core.random import as_key
from jaxmc.direct.checks import all_finite, as_real, verify
from jaxmc.direct.inversion import Sample
from jaxmc.direct.simulate import candidates, log_weight, run, uniforms

_LEAST_BATCH, _LARGEST_BATCH = 32, 16384
# An envelope that touches the target may pass under it by this many roundings of the logs.
_ROUNDINGS = 32


class Accepted(Sample):
    """The draws of `accept_reject`.

    Attributes:
        tries: The candidates that each draw took. For normalised densities their mean is `c`.
        least_log_c: The largest `log(f / q)` that was seen. No smaller `log_c` can be right.
    """

    tries: Any
    least_log_c: Any


class _Progress(NamedTuple):
    key: Any
    draws: PyTree
    found_at: Any  # each draw's place among all candidates
    filled: Array
    tried: Array  # may wrap around: only differences are used
    least_log_c: Array
    covered: Array


def accept_reject(
    key: int | Array,
    logdensity: Callable[[PyTree], Any],
    propose: Callable[[Array], PyTree],
    log_q: Callable[[PyTree], Any],
    log_c: Any,
    *,
    draws: int,
    max_tries: int = 1_000_000,
) -> Accepted:
    """Exact draws from a density `f`, given a proposal `q` with `f <= c q` (von Neumann, 1951).

    Candidates are tried in batches and the accepted ones are packed together, so the cost follows
    the mean number of tries, not the largest. That mean is `c` over the mass of `f`, and usually
    grows exponentially with the dimension. Differentiating the draws is an error.

    Args:
        key: An integer seed, a typed key or a legacy key.
        logdensity: `log f` of one point, which may be any pytree. It need not be normalised.
        propose: `propose(key)` returns one candidate.
        log_q: The log density of a candidate.
        log_c: The log of the envelope's constant.
        draws: The number of draws.
        max_tries: The most candidates that one draw may take.

    Raises:
        SamplingError: A candidate proves `log_c` too small, a density is NaN, or a draw is not
            found within `max_tries`.
    """
    draws, max_tries = count("draws", draws), count("max_tries", max_tries)
    (log_c,) = as_real(log_c)
    if log_c.ndim:
        raise ValueError(f"log_c must be a scalar; got shape {log_c.shape}.")
    verify(abs(log_c) < np.inf, lambda: f"log_c must be finite; got {log_c}.")
    batch = min(max(draws // 4, _LEAST_BATCH), _LARGEST_BATCH)

    def search(key: Array, log_c: Array) -> tuple[_Progress, Array]:
        def propose_batch(key: Array) -> tuple[PyTree, Array, Array]:
            return candidates(key, batch, logdensity, propose, log_q)

        end = _fill(key, propose_batch, log_c, draws, max_tries)
        return end, jnp.diff(end.found_at, prepend=0)

    end, tries = run(search, as_key(key), log_c)
    least = end.least_log_c
    valid = verify(
        least == least,
        "A log density is NaN at a candidate. Outside its support, the target's must be -inf.",
    )
    valid &= verify(
        end.covered,
        lambda: (
            f"The envelope is too small: log_c is {log_c:.7g}, but logdensity - log_q reached "
            f"{least:.7g}. Raise log_c above that, or use a proposal with heavier tails."
        ),
    )
    valid &= verify(
        (end.filled == draws) & (tries <= max_tries).all(),
        lambda: (
            f"{max_tries:,} candidates in a row were rejected. log_c is {log_c:.7g}, and "
            f"logdensity - log_q was at most {least:.7g}. Lower log_c if it is loose, use a closer "
            "proposal, or raise max_tries."
        ),
    )
    valid &= verify(all_finite(end.draws), "Some accepted candidates are NaN or infinite.")
    values, tries = blank_unless(valid, (end.draws, tries))
    return Accepted(values, valid, tries, least)


@jax.custom_jvp
def _refuse_derivatives(tree: PyTree) -> PyTree:
    return tree


@_refuse_derivatives.defjvp
def _no_derivative(primals: PyTree, tangents: PyTree) -> NoReturn:
    # JAX would differentiate the candidates and ignore which of them are accepted.
    raise TypeError(
        "The draws of accept_reject have no derivatives. Apply jax.lax.stop_gradient to its "
        "parameters, or use inverse_cdf or importance."
    )


def _fill(
    key: Array,
    propose_batch: Callable[[Array], tuple[PyTree, Array, Array]],
    log_c: Array,
    draws: int,
    max_tries: int,
) -> _Progress:
    """Try batches until there are enough draws, or it is known that there will be none."""

    def goes_on(now: _Progress) -> Array:
        waited = now.tried - now.found_at[jnp.maximum(now.filled - 1, 0)]
        return (now.filled < draws) & (waited < max_tries) & now.covered

    def try_batch(now: _Progress) -> _Progress:
        """A finished run of a `vmap` stays as it is, without a pass over its draws."""
        is_going = goes_on(now)
        key, propose_key, accept_key = jax.random.split(now.key, 3)
        points, log_f, log_q = _refuse_derivatives(propose_batch(propose_key))
        log_ratio, size = log_weight(log_f, log_q), len(log_f)
        accepted = jnp.log(uniforms(accept_key, size, log_f.dtype)) < log_ratio - log_c
        rounding = jnp.finfo(log_f.dtype).eps * (1 + abs(log_f) + abs(log_q))
        covered = (log_ratio <= log_c + _ROUNDINGS * rounding) & (log_ratio < jnp.inf)
        filled = now.filled + jnp.cumsum(accepted, dtype=jnp.int32)
        slots = jnp.where(accepted & is_going, filled - 1, draws)
        places = now.tried + jnp.arange(1, size + 1, dtype=jnp.int32)
        kept, found_at = jax.tree.map(
            lambda old, new: old.at[slots].set(new, mode="drop"),
            (now.draws, now.found_at),
            (points, places),
        )
        new = _Progress(
            key=None,
            draws=None,
            found_at=None,
            filled=jnp.minimum(filled[-1], draws),
            tried=places[-1],
            least_log_c=jnp.maximum(now.least_log_c, log_ratio.max()),
            covered=(covered | (log_ratio == -jnp.inf)).all(),
        )
        new = select(is_going, new, now._replace(key=None, draws=None, found_at=None))
        return new._replace(key=key, draws=kept, found_at=found_at)

    points, log_f, _ = jax.eval_shape(propose_batch, key)
    start = _Progress(
        key=key,
        draws=jax.tree.map(lambda x: jnp.zeros((draws, *x.shape[1:]), x.dtype), points),
        found_at=jnp.zeros(draws, jnp.int32),
        filled=jnp.int32(0),
        tried=jnp.int32(0),
        least_log_c=jnp.full((), -jnp.inf, log_f.dtype),
        covered=jnp.isfinite(log_c),
    )
    return jax.lax.while_loop(lambda now: any_chain(goes_on(now)), try_batch, start)
