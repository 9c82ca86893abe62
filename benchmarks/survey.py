"""Every kernel and estimator through each interface, small and large, beside a peer, in float32.

python -m benchmarks survey                      all
python -m benchmarks survey large kernels        one table
python -m benchmarks survey small NUTS smc       some rows

`docs/survey.md` says what each column measures.
"""

import functools
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc as mc
from benchmarks import survey_cases, survey_estimators
from benchmarks.report import timed

# Density calls in one timing of a compiled program, which then takes about a twentieth of a second.
_CALLS = {"small": 100_000, "large": 40_000}
# A plain call of `sample` also traces the density and checks the draws, so it runs for longer.
_LONGER = {"small": 12, "large": 6}
_RUNS, _BATCHES, _PER_BATCH, _MOST_ERRORS = 4, 32, 40, 5


def best(function, *args):
    """The shorter of two times, or the only one if that is long, and the value."""

    def once():
        return timed(lambda: jax.device_get(function(*args)))

    first = once()
    return first if first[0] > 0.3 else min(first, once(), key=lambda pair: pair[0])


def compiled(functions, *args):
    """Each function as a program. One compiles while the next is traced."""
    with ThreadPoolExecutor(2) as pool:
        jobs = [f and pool.submit(jax.jit(f).lower(*args).compile) for f in functions]
        return [job and job.result() for job in jobs]


def mebibytes(program):
    """What XLA allocates for a program's results and temporaries, for one of its runs."""
    found = program.memory_analysis()
    return (found.temp_size_in_bytes + found.output_size_in_bytes) / 2**20 / _RUNS


@functools.cache
def _imbalance(model):
    def imbalance(x):
        logdensity = model.density or model.target(model.data)
        gains = jax.vmap(logdensity)(model.neighbours(x)) - logdensity(x)
        return jnp.sum(gains * jax.nn.sigmoid(gains))

    return jax.jit(jax.vmap(imbalance))


def is_right(model, draws, log_weights=None):
    """Whether draws `[..., draw, *position]` move, and balance with their neighbours.

    Barker moves between neighbours are in detailed balance under the target, so the gain in log
    density that they would bring has the mean zero.
    """
    shape = model.starts.shape[1:]
    moves = (draws != draws.take([0], -1 - len(shape))).any()
    draws = draws.reshape(-1, *shape)
    picks = np.linspace(0, len(draws) - 1, _BATCHES * _PER_BATCH).astype(int)
    terms = _imbalance(model)(draws[picks])
    if log_weights is not None:
        logs = np.ravel(log_weights)[picks]
        terms = np.exp(logs - logs.max()) * np.asarray(terms)
    means = np.reshape(terms, (_BATCHES, -1)).mean(1)
    return moves and abs(means.mean()) < _MOST_ERRORS * means.std(ddof=1) / _BATCHES**0.5


def scanned(init, step, gradients, draws):
    """The loop that a user writes around a bare kernel. It gives draws, weights and gradients."""

    def run(starts, thin):
        def row(carry, key):
            def one(index, carry):
                keys = jax.random.split(jax.random.fold_in(key, index), len(carry[1]))
                states, info = jax.vmap(step)(keys, carry[0])
                return states, carry[1] + gradients(info)

            states, _ = carry = jax.lax.fori_loop(0, thin, one, carry)
            return carry, jax.vmap(_kept)(states)

        states = jax.vmap(init)(starts)
        carry = (states, jnp.zeros(len(jax.tree.leaves(starts)[0]), int))
        (_, counts), kept = jax.lax.scan(row, carry, jax.random.split(jax.random.key(0), draws))
        return *jax.tree.map(lambda x: jnp.moveaxis(x, 0, 1), kept), counts.sum()

    return run


def _kept(state):
    if (log_weight := getattr(state, "log_weight", None)) is None or not log_weight.ndim:
        return state.position, log_weight
    return state.members.position[-1], log_weight[-1]


def _thin(size, states, cost):
    return max(round(_CALLS[size] / (states * cost * survey_cases.SIZES[size][3])), 1)


@functools.cache
def peer_timer(size, peer, states):
    """A function that times the peer's step or gradient; its seconds of compiling; its memory."""
    per_leap = 2 if peer.name == "adjusted_mclmc" else 1
    loop = scanned(
        peer.init,
        peer.step,
        lambda info: per_leap * getattr(info, "num_integration_steps", 0),
        survey_cases.SIZES[size][3],
    )
    model, thin = peer.model, _thin(size, states, 2 * peer.cost)
    args = (np.resize(model.starts, (states, *model.starts.shape[1:])), thin)
    compiling, (program,) = timed(compiled, [loop], *args)
    draws, _, gradients = jax.device_get(program(*args))
    if len(model.starts) > 1 and not is_right(model, draws):
        print(f"{peer.name} failed its check with {states} states.")
    work = gradients or draws.shape[1] * thin * states
    return lambda: best(program, *args)[0] / work, compiling, mebibytes(program)


def _starts(case, chains):
    """For each of `_RUNS` runs, a start for each member of each chain."""
    pool, members = case.model.starts, (case.members,) * (case.members > 1)
    starts = np.resize(pool, (_RUNS, chains, *members, *pool.shape[1:]))
    if not members:
        return starts
    return mc.Members((pool.mean(0) + case.widths * (starts - pool.mean(0))).astype(pool.dtype))


def kernel_row(size, case):
    _, _, chains, draws, _ = survey_cases.SIZES[size]
    kernel, model, states = case.kernel, case.model, chains * case.members
    kernel = kernel if isinstance(kernel, mc.Kernel) else kernel()
    cost = (case.calls or 1) * case.peer.cost
    long, thin, short = (_thin(size, states, x * cost) for x in (1 / _LONGER[size], 1, _RUNS))

    def run(starts, data, thin, key=0):
        options = {"warmup": 0, "draws": draws, "thin": thin}
        return mc.sample(key, model.target(data), mc.PerChain(starts), kernel, **options)

    def kept(result):
        return result.draws, result.log_weights, result.num_gradients.sum()

    def first_of(starts):
        return jax.tree.map(lambda x: x[0], starts)

    def plain(starts, data):
        return kept(run(first_of(starts), data, long))

    def bare(starts, data):
        return scanned(
            lambda x: kernel.init(model.target(data), x),
            lambda key, state: kernel.step(key, model.target(data), state),
            lambda info: 0 if info.num_gradients is None else info.num_gradients,
            draws,
        )(first_of(starts), thin)

    def mapped(starts, data):
        return kept(jax.vmap(lambda x, key: run(x, data, short, key))(starts, jnp.arange(_RUNS)))

    def slope(starts, data):
        def mean(data):
            result = run(first_of(starts), data, thin)
            return result.mean(lambda x: 1.0 * x.ravel()[1]), kept(result)

        slopes, (draws, *rest) = jax.grad(mean, has_aux=True)(data)
        return jnp.where(jnp.isfinite(slopes).all(), draws, 0), *rest

    starts = _starts(case, chains)
    first, again = (timed(run, first_of(starts), model.data, short)[0] for _ in range(2))
    if len(model.starts) == 1:
        settled = run(first_of(starts), model.data, max(long, 20)).draws[:, -_RUNS:]
        starts = np.ascontiguousarray(settled.swapaxes(0, 1))
    programs = (
        plain,
        *compiled([bare, mapped, None if model.density else slope], starts, model.data),
    )
    cells, costs = [], []
    for program, runs, steps in zip(
        programs, (1, 1, _RUNS, 1), (long, thin, short, thin), strict=True
    ):
        if program is None:
            cells.append("-")
            continue
        seconds, (*found, gradients) = best(program, starts, model.data)
        work = gradients if case.calls is None else runs * draws * steps * states * case.calls
        # The peer is timed afresh beside each figure, because a machine's speed drifts.
        costs.append(peer_timer(size, case.peer, runs * states)[0]())
        ratio = costs[-1] * work / seconds
        cells.append(ratio if is_right(model, *found) else f"wrong ({ratio:.2g})")
    compiling = max(first - again, 0), peer_timer(size, case.peer, states)[1]
    memory = mebibytes(programs[2]), peer_timer(size, case.peer, _RUNS * states)[2]
    return [case.peer.name, 1e6 * costs[0], *cells, compiling, memory]


def host_mebibytes(function, *args):
    """The peak of what Python and NumPy allocate."""
    tracemalloc.start()
    function(*args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def estimator_row(size, case):
    one, keys = np.float32(1), np.arange(_RUNS)

    def side(function, interfaces):
        """Seconds for each interface, whether all is right, seconds of compiling, and memory."""
        first = timed(lambda: jax.device_get(function(0, one)))[0]
        forms = {
            "vmap": lambda t: jax.vmap(function, (0, None))(keys, t),
            "grad": jax.value_and_grad(lambda t: function(0, t)),
        }
        mapped, slope = compiled(
            [f if name in interfaces else None for name, f in forms.items()], one
        )
        found = [best(function, 0, one), mapped and best(mapped, one), slope and best(slope, one)]
        memory = mebibytes(mapped) if mapped else host_mebibytes(function, 0, one)
        return found, max(first - found[0][0], 0), memory

    ours, compiling, memory = side(case.ours, case.interfaces)
    is_jax = hasattr(case.theirs, "lower")
    theirs, peer_compiling, peer_memory = side(case.theirs, case.interfaces if is_jax else "")
    exact = theirs[0][1] if case.exact is None else case.exact
    if not np.allclose(theirs[0][1], exact, rtol=0, atol=case.tolerance):
        print(f"{case.peer} gave {theirs[0][1]}, and not {exact}.")
    cells = []
    # Host code takes its runs in turn, and needs two for a finite difference.
    for column, (own, peer, calls) in enumerate(zip(ours, theirs, (1, _RUNS, 2), strict=True)):
        if own is None:
            cells.append("-")
            continue
        ratio = (peer[0] if peer else calls * theirs[0][0]) / own[0]
        value, slope = own[1] if column == 2 else (own[1], 0)
        is_near = np.allclose(value, exact, rtol=0, atol=case.tolerance)
        is_near &= column < 2 or abs(slope - case.slope) <= 3 * case.tolerance
        cells.append(ratio if is_near else f"wrong ({ratio:.2g}: {own[1]}, {exact})")
    return [
        case.peer,
        1e3 * theirs[0][0],
        *cells,
        (compiling, peer_compiling),
        (memory, peer_memory),
    ]


_TABLES = {
    "kernels": (survey_cases.cases, kernel_row, ["Its µs", "`sample`", "`step`"]),
    "estimators": (survey_estimators.cases, estimator_row, ["Its ms", "Call"]),
}


def _cell(value):
    if isinstance(value, tuple):
        return " / ".join(map(_cell, value))
    return value if isinstance(value, str) else f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _print_row(cells):
    print("| " + " | ".join(map(_cell, cells)) + " |", flush=True)


def main(names):
    warnings.simplefilter("ignore", mc.SamplingWarning)
    only = set(names) - {*_TABLES, *survey_cases.SIZES}
    for table in [name for name in _TABLES if name in names] or _TABLES:
        build, measure, columns = _TABLES[table]
        header = ["", "Peer", *columns, "`vmap`", "`grad`", "Compiling, s", "MiB"]
        for size in [name for name in survey_cases.SIZES if name in names] or survey_cases.SIZES:
            print(f"\n{size.capitalize()} {table}: times as fast as the peer; jaxmc / peer\n")
            _print_row(header)
            _print_row(["---"] * len(header))
            for name, case in build(size).items():
                if name in only or not only:
                    _print_row([name, *measure(size, case)])
