"""Tours against enumeration, the oracles of twelve cities, and TSPLIB."""

import itertools
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxmc as mc
from benchmarks.tours import OPTIMA
from examples import travelling_salesman as example
from jaxmc import tours
from jaxmc.tours import ladder
from jaxmc.tours.completion import shortest_path
from jaxmc.tours.local_search import nearest, polished
from jaxmc.tours.model import distance_matrix, tour_length
from tests.helpers import ORACLES, assert_independent_mean, quietly, run_bare

ORACLE = ORACLES["tsp_12"]
CITIES = np.array(ORACLE["xy"])
SEVEN = tours.Salesman(CITIES[ORACLE["build_order"][:7]], temperature=ORACLE["tau"])
SIZES = ORACLE["level_sizes"]
RNG = np.random.default_rng


def rung(size, heating=1.0):
    """Every tour of the first cities, followed by the others; its length; and its log weight."""
    every = np.array([(0, *rest) for rest in itertools.permutations(range(1, size))])
    lengths = tour_length(SEVEN.distances.astype(float), every)
    padded = np.hstack([every, np.tile(np.arange(size, 7), (len(every), 1))])
    return padded, lengths, -lengths / (ORACLE["tau"] * heating)


def data_file(name):
    path = pathlib.Path(os.environ.get("JAXMC_DATA", ""), "tsplib", f"{name}.tsp")
    if not path.exists():
        pytest.skip("JAXMC_DATA does not point to a folder with tsplib/.")
    return path


def test_the_build_order_and_the_rungs_match_the_oracle():
    order = jax.jit(tours.build_order)(distance_matrix(CITIES, None))
    assert order.tolist() == ORACLE["build_order"]
    for size, log_z, mean in zip(SIZES, ORACLE["log_z"], ORACLE["mean_length"], strict=True):
        _, lengths, logs = rung(size)
        np.testing.assert_allclose(special.logsumexp(logs), log_z, rtol=1e-6)
        np.testing.assert_allclose(special.softmax(logs) @ lengths, mean, rtol=1e-6)


def test_two_opt_is_exactly_as_many_metropolis_steps_as_it_has_tries():
    every, lengths, logs = rung(7)
    index = {tuple(tour): i for i, tour in enumerate(every)}
    matrix = np.zeros((720, 720))
    for (i, tour), (a, b) in itertools.product(enumerate(every), np.ndindex(6, 6)):
        low, high = 1 + min(a, b), 2 + max(a, b)
        j = index[(*tour[:low], *tour[low:high][::-1], *tour[high:])]
        matrix[i, j] += min(1, np.exp(logs[j] - logs[i])) / 36
    matrix += np.diag(1 - matrix.sum(1))
    law = np.linalg.matrix_power(matrix, 6)[0]
    end = run_bare(tours.TwoOpt(3), SEVEN, np.tile(every[0], (40_000, 1)), 2)[0]
    found = SEVEN.length(np.asarray(end.position))
    np.testing.assert_allclose(end.log_density, -found / ORACLE["tau"], rtol=1e-6)
    assert_independent_mean(np.c_[found, end.position], law @ np.c_[lengths, every])


def check_ladder_moves():
    """Two moves from the exact joint law, with unequal blocks, temperatures and shares."""
    sizes, heating = (4, 5, 7), (1.3, 1.1, 1.0)
    every, _, logs = zip(*map(rung, sizes, heating), strict=True)
    constants = np.array([special.logsumexp(x) for x in logs]) + np.array([0.3, -0.2, 0.0])
    rungs = np.repeat(np.arange(3), list(map(len, every)))
    law = special.softmax(np.concatenate(logs) - constants[rungs])
    picks, every = RNG(0).choice(len(law), 200_000, p=law), np.vstack(every)
    kernel = tours.BuildUp(sizes, heating=heating, log_constants=constants, tries=2)
    end = run_bare(kernel, SEVEN, mc.AtRung(every[picks], rungs[picks]), 2)[0]

    def features(rungs, tours):
        here = np.eye(3)[rungs]
        return np.c_[here, here * SEVEN.length(tours)[:, None], tours]

    found = features(np.asarray(end.rung), np.asarray(end.position))
    weights = np.exp(np.asarray(end.log_w, float))[:, None]
    assert_independent_mean(weights * found, 4 * law @ features(rungs, every))


def test_ladder_moves_are_correctly_weighted():
    check_ladder_moves()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("resized", lambda tour, work: (tour, work / 2)),
        ("propose_rung", lambda other, log_q_ratio: (other, 0.0)),
    ],
)
def test_wrong_ladder_ratios_are_caught(monkeypatch, name, wrong):
    right = getattr(ladder, name)
    monkeypatch.setattr(ladder, name, lambda *args: wrong(*right(*args)))
    with pytest.raises(AssertionError):
        check_ladder_moves()


def test_warm_up_learns_the_exact_normalisers():
    kernel, options = (
        tours.BuildUp(SIZES, heating=1, tries=32),
        {"record": SEVEN.length, "draws": 5000},
    )
    results = [quietly(seed, SEVEN, np.arange(7), kernel, **options) for seed in range(12)]
    learned = [result.kernel.log_constants for result in results]
    assert_independent_mean(learned, np.array(ORACLE["log_z"]) - ORACLE["log_z"][0])
    assert np.std(learned, 0).max() < 0.05
    assert_independent_mean([result.mean() for result in results], ORACLE["mean_length"][-1])


def test_the_window_is_solved_exactly():
    tables = RNG(0).random((20, 7, 7), np.float32)
    paths = np.array([(0, *inner, 6) for inner in itertools.permutations(range(1, 6))])
    best = paths[tables[:, paths[:, :-1], paths[:, 1:]].sum(-1).argmin(1), 1:-1]
    np.testing.assert_array_equal(jax.jit(jax.vmap(shortest_path))(tables), best)


def test_no_reversal_or_short_shift_improves_a_polished_tour():
    points = RNG(0).random((30, 9, 2))  # nine cities are all each other's neighbours
    tables = np.stack([distance_matrix(x, None) for x in points])
    polish = jax.jit(jax.vmap(lambda d: polished(d, nearest(d), jnp.arange(9, dtype=jnp.int32))))
    for table, tour in zip(tables, np.asarray(polish(tables)), strict=True):
        assert sorted(tour) == list(range(9))
        others = []
        for turned in (np.roll(tour, shift).tolist() for shift in range(9)):
            others += [turned[:cut][::-1] + turned[cut:] for cut in range(2, 8)]
            for size, cut, way in itertools.product((1, 2, 3), range(4, 9), (1, -1)):
                others.append(turned[size:cut] + turned[:size][::way] + turned[cut:])
        assert tour_length(table, np.array(others)).min() > tour_length(table, tour) - 1e-5


@pytest.mark.slow
def test_the_example_finds_the_best_tour_of_a_grid(capsys):
    tour = example.main(["--effort", "0.1"])
    assert tour.length == 48 and "length 48," in capsys.readouterr().out
    assert tour.order[0] == 0 and sorted(tour.order) == list(range(48))
    steps = np.diff(np.argwhere(np.ones((6, 8)))[[*tour.order, 0]], axis=0)
    assert (abs(steps).sum(1) == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ladder", "anneal"])
def test_twelve_cities_at_any_scale_under_jit_and_vmap(method):
    scales = np.array([1e-6, 1, 1e9], np.float32)
    solve = jax.jit(jax.vmap(lambda s: tours.solve(0, s * CITIES, method=method, effort=0.1)))
    np.testing.assert_allclose(solve(scales).length / scales, ORACLE["optimal_length"], rtol=1e-6)


@pytest.mark.slow
def test_few_cities_repeated_cities_and_float64(x64):
    for size, length in {1: 0, 2: 2, 3: 4, 4: 6, 5: 8}.items():
        assert tours.solve(0, RNG(0).permutation(size)[:, None], effort=0.1).length == length
    assert tours.solve(0, np.zeros((5, 2)), effort=0.1).length == 0
    repeated = tours.solve(0, np.tile(CITIES, (4, 1)), effort=0.1)
    np.testing.assert_allclose(repeated.length, ORACLE["optimal_length"], rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMA)
def test_tsplib_problems_are_solved_nearly_or_exactly(name):
    distances = tours.read_tsplib(data_file(name)).distances
    allowed = 1 if len(distances) <= 52 else 1.01 if len(distances) <= 101 else 1.03
    assert OPTIMA[name] <= tours.solve(0, distances=distances).length <= allowed * OPTIMA[name]


@pytest.mark.parametrize(
    ("name", "length"),
    list(zip(OPTIMA, [12198, 3436, 22205, 191387, 2062, 221440, 309636], strict=True)),
)
def test_tsplib_distances_give_the_published_length_in_file_order(name, length):
    distances = tours.read_tsplib(data_file(name)).distances
    assert tour_length(distances, np.arange(len(distances))) == length


TRIANGLE = "NAME: t\nTYPE : TSP\nDIMENSION: 3\nEDGE_WEIGHT_TYPE: EUC_2D\nNODE_COORD_SECTION\n"
TRIANGLE += "1 0 0\n3 3.0e0 4\n2 2.5 0\nEOF\n"
EXPLICIT = "DIMENSION: 4\nEDGE_WEIGHT_TYPE: EXPLICIT\nEDGE_WEIGHT_FORMAT: {}\nEDGE_WEIGHT_SECTION\n"


def read(folder, text):
    (folder / "a.tsp").write_bytes(text.encode())
    return tours.read_tsplib(folder / "a.tsp")


@pytest.mark.parametrize(
    ("kind", "sides"),
    [("EUC_2D", [3, 5, 4]), ("CEIL_2D", [3, 5, 5]), ("MAN_2D", [3, 7, 5]), ("ATT", [1, 2, 2])],
)
def test_each_kind_of_distance_is_rounded_its_own_way(tmp_path, kind, sides):
    text = "\ufeff" + TRIANGLE.replace("EUC_2D", kind).replace("\n", " \r\n\r\n")
    name, distances, coordinates = read(tmp_path, text)
    assert (name, coordinates[1, 0]) == ("t", 2.5)
    assert distances[np.triu_indices(3, 1)].tolist() == sides


@pytest.mark.parametrize(
    ("layout", "numbers"),
    [
        ("FULL_MATRIX", "9 1 2 3 1 9 4 5 2 4 9 6 3 5 6 9"),
        ("UPPER_ROW", "1 2 3\n4 5 6"),
        ("LOWER_ROW", "1 2 4 3 5 6"),
        ("UPPER_COL", "1 2 4 3 5 6"),
        ("UPPER_DIAG_ROW", "0 1 2 3 0 4 5 0 6 0"),
        ("LOWER_DIAG_ROW", "0 1 0 2 4 0 3 5 6 0"),
    ],
)
def test_each_layout_of_a_matrix(tmp_path, layout, numbers):
    expected = [[0, 1, 2, 3], [1, 0, 4, 5], [2, 4, 0, 6], [3, 5, 6, 0]]
    assert read(tmp_path, EXPLICIT.format(layout) + numbers).distances.tolist() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (": TSP", ": ATSP", "TYPE must be"),
        ("EUC_2D", "XRAY1", "EDGE_WEIGHT_TYPE must be"),
        ("DIMENSION: 3", "DIMENSION: 4", "12 numbers for 4 cities"),
        ("DIMENSION: 3", "DIMENSION: 85900", "from 2 to 5000"),
        ("2.5", "2,5", "line 8 must be numbers"),
        ("2.5", "nan", "one finite point"),
        ("3 3.0e0", "2 3", "each city from 1 to 3"),
        ("EOF", "FIXED_EDGES_SECTION", "not supported"),
        ("EOF", TRIANGLE, "a second time"),
    ],
)
def test_bad_files_are_refused(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, TRIANGLE.replace(old, new))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tours.solve(0), "either coordinates or distances"),
        (lambda: tours.solve(0, np.ones(5)), "a row for each city"),
        (lambda: tours.solve(0, np.ones((5001, 2))), "limit is 5,000"),
        (lambda: tours.solve(0, [[0, 1], [np.nan, 2]]), "row 1, column 0"),
        (lambda: tours.solve(0, SEVEN.distances), "Pass it as distances="),
        (lambda: tours.solve(0, distances=CITIES), "square"),
        (lambda: tours.solve(0, distances=[[0, 1], [2, 0]]), "symmetric"),
        (lambda: tours.solve(0, distances=[[0, -1], [-1, 0]]), "negative"),
        (lambda: tours.solve(0, CITIES, method="exact"), "method"),
        (lambda: tours.solve(0, CITIES, effort=0), "effort"),
        (lambda: tours.solve(0, CITIES, window=15), "window"),
        (lambda: tours.Salesman(CITIES, temperature=0), "temperature"),
        (lambda: tours.BuildUp((5, 5, 7)), "rising"),
        (lambda: tours.BuildUp((5, 7), heating=[1, 2]), "1 at the top"),
        (lambda: mc.sample(0, SEVEN, np.arange(7), tours.BuildUp((3, 5))), "all 7 cities"),
        (lambda: mc.sample(0, SEVEN, np.arange(7)[::-1]), "starts with city 0"),
        (lambda: mc.sample(0, SEVEN, np.arange(6)), "7 integers"),
        (lambda: mc.sample(0, lambda t: 0.0, np.arange(7), tours.TwoOpt()), "reverse_segment"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
