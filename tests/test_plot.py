"""Pictures show the numbers of their run, and refuse other runs."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxmc as mc
from tests.helpers import normal, quietly

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def result_with(estimates=None, extras=None, **fields):
    blank = dict.fromkeys(("draws", "state", "evidence", "gradient_counts"))
    given = {"valid": np.True_, "kernel": mc.MALA(), "info": mc.Info(extras=extras)}
    return mc.Result(**blank | given | fields, estimates=estimates or {})


def heights(ax):
    return [bar.get_height() for bar in ax.patches]


@pytest.mark.slow
def test_ladders_of_real_runs():
    betas = [0.1, 0.4, 1.0]
    parallel = quietly(0, normal, 0.0, mc.ParallelTempering(mc.RandomWalk(), betas=betas))
    np.testing.assert_allclose(heights(mc.plot.ladder(parallel)), parallel.estimates["swap_rates"])
    ends = [line.get_ydata()[-1] for line in mc.plot.round_trips(parallel).lines]
    assert sum(ends) == parallel.estimates["round_trips"]

    kernel = mc.TemperedDynamicWeighting(mc.RandomWalk(), betas=betas)
    single = quietly(0, normal, 0.0, kernel)
    np.testing.assert_allclose(heights(mc.plot.ladder(single)), single.estimates["rung_shares"])
    for line, name in (
        (mc.plot.rungs(single, chain=1).lines[0], "rung"),
        (mc.plot.weights(single).lines[1], "log_weight"),
    ):
        np.testing.assert_array_equal(line.get_ydata(), single.info.extras[name][1])


def test_bins_that_were_not_reached_are_left_out():
    result = result_with(
        {
            "log_bin_mass": np.array([-1.0, -np.inf, -3.0]),
            "log_bin_mass_mcse": np.array([0.1, 0.0, np.inf]),
            "visit_frequencies": np.array([0.6, 0.0, 0.4]),
            "wanted_frequencies": np.array([0.5, 0.0, 0.5]),
        }
    )
    np.testing.assert_allclose(heights(mc.plot.visits(result)), [1.2, 0.8])
    model = mc.lattice.Ising((2, 3), 0.0)
    points, doubtful = mc.plot.density_of_states(result, model, values=[4, 8, 12]).lines
    shift = 6 * np.log(2)
    np.testing.assert_allclose(points.get_xydata(), [[4, shift - 1], [12, shift - 3]])
    assert doubtful.get_xdata().tolist() == [12]


def test_a_long_trace_is_thinned():
    lines = mc.plot.weights(result_with(log_weights=np.zeros((50, 100_000)))).lines
    assert (len(lines), len(lines[0].get_xdata())) == (8, 4000)


def test_a_tour_is_closed_and_names_stay_text():
    cities, names = np.array([[0, 0], [1, 0], [0, 2]]), ["$5 or $\\frac", "b", "c"]
    ax = mc.plot.tour(cities, [0, 2, 1], names=names)
    ax.figure.canvas.draw()  # as mathematics, the first name would not parse
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), cities[[0, 2, 1, 0]])
    assert [text.get_text() for text in ax.texts] == names


def test_all_spins_up_is_not_drawn_like_all_down():
    images = [mc.plot.lattice(np.full((2, 2), spin)).images[0] for spin in (1, -1)]
    assert [image.to_rgba(image.get_array())[0, 0, 0] for image in images] == [0, 1]


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: mc.plot.ladder(result_with()), "tempering kernel; got one of MALA"),
        (lambda: mc.plot.visits(result_with()), "flat-histogram"),
        (lambda: mc.plot.weights(result_with()), "weighted kernel"),
        (lambda: mc.plot.weights(result_with(valid=np.ones(2, bool))), "one run"),
        (lambda: mc.plot.lattice(np.ones((4, 3, 3))), "two-dimensional"),
        (lambda: mc.plot.tour(np.ones((3, 2)), [0, 1, 1]), "once"),
    ],
)
def test_the_wrong_input_is_named(draw, cause):
    with pytest.raises(ValueError, match=cause):
        draw()


def test_without_matplotlib_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        mc.plot.lattice(np.ones((2, 2)))
