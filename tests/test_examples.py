"""The worked examples print answers that agree with the exact ones beside them."""

import json
import pathlib
import re
import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from examples import flat_three_states, twelve_cities
from tests.helpers import LIMIT, ORACLES, assert_mean

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def answers(name, capsys):
    runpy.run_path(str(EXAMPLES / name))
    lines = capsys.readouterr().out.splitlines()
    assert not any("fails" in line for line in lines)
    return [line.split("   exact ") for line in lines if "   exact " in line]


def test_finite_chains(capsys):
    pairs = answers("finite_chains.py", capsys)
    assert len(pairs) > 20
    for left, exact in pairs:
        answer = json.loads(left[left.index("[") :])
        assert_allclose(answer, json.loads(exact), atol=1e-9, err_msg=left)


def test_the_index_lists_every_example():
    index = (EXAMPLES.parent / "docs" / "examples.md").read_text()
    assert set(re.findall(r"`(\w+\.py)`", index)) == {path.name for path in EXAMPLES.glob("*.py")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "direct_simulation.py",
        "drift_conditions.py",
        "gibbs_sampling.py",
        "ladders.py",
        "metropolis_family.py",
        "unknown_normalisers.py",
    ],
)
def test_simulated_answers(name, capsys):
    pairs = answers(name, capsys)
    assert len(pairs) > 6
    for left, exact in pairs:
        words = left.split()
        value, error = (words[-3], words[-1]) if "+-" in words else (words[-1], 0)
        assert abs(float(value) - float(exact)) <= LIMIT * float(error), left


def test_the_exact_means_of_eight_schools():
    effects, errors = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    tau = stats.halfcauchy.ppf((np.arange(2000) + 0.5) / 2000, scale=5)
    variances = errors**2 + tau[:, None] ** 2
    precision, shift = 1 / 25 + (1 / variances).sum(1), (effects / variances).sum(1)
    misfit = (np.log(variances) + effects**2 / variances).sum(1) - shift**2 / precision
    means = np.average([shift / precision, tau], 1, np.exp(-misfit / 2) / precision**0.5)
    claim = "are {:.3f} for mu and {:.3f} for tau".format(*means)
    assert claim in (EXAMPLES / "eight_schools.py").read_text()


@pytest.mark.slow
def test_annealing(capsys):
    pairs = [(left.split()[-1], exact) for left, exact in answers("annealing.py", capsys)]
    oracle = ORACLES["samc_multimodal"]
    assert_allclose(np.array(pairs, float).T, [[oracle["min_H"], *oracle["argmin"][1]]] * 2, 1e-4)


@pytest.mark.slow
def test_twelve_cities(capsys):
    oracle = ORACLES["tsp_12"]
    result, log_z = twelve_cities.main(effort=0.1)
    both = "{0:.5f}   exact {0:.5f}".format(oracle["optimal_length"])
    assert capsys.readouterr().out.count(both) == 2
    assert_allclose(log_z, oracle["log_z"])
    assert_allclose(result.kernel.log_constants, log_z - log_z[0], atol=LIMIT * 0.05)
    assert_mean(result, oracle["mean_length"][-1])


@pytest.mark.slow
def test_generalized_wang_landau(capsys):
    for result in flat_three_states.generalized(draws=2000):
        assert_mean(result, ORACLES["three_state"]["target"], lambda state: state == np.arange(3))
    assert capsys.readouterr().out.count("exact") == 3


@pytest.mark.slow
def test_getting_started():
    """Its blocks are marked `py`, since they compile for too long to be run by default."""
    page, names = (EXAMPLES.parent / "docs" / "getting_started.md").read_text(), {}
    exec("\n".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)), names)
    assert names["data"].posterior["z"].sizes["hospital"] == 5

    assert_mean(names["tempered"], 2.5)
    estimates = names["tempered"].estimates
    assert abs(estimates["log_evidence"] - np.log(4)) < LIMIT * estimates["log_evidence_mcse"]

    kaufman, (energy, error) = ORACLES["ising_kaufman"], names["found"].energy
    exact = kaufman["L16"]["energy_per_site"][kaufman["K"].index(0.5)]
    assert abs(energy[2] - exact) < LIMIT * error[2] and not names["runs"].problems

    x = np.linspace(-4, 4, 2001)
    mean = np.average(x, weights=np.exp(float(names["tilt"]) * x - x**4))
    assert abs(mean - 0.5) < LIMIT * 0.5 / 1000**0.5  # a run has over 1,000 effective draws
