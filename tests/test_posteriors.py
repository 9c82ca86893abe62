"""Default settings against posteriordb's reference answers, from an uninformed start."""

import pytest

from benchmarks import models, samplers


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("eight_schools", [0]),
        ("sblrc", [0]),
        *(pytest.param(name, range(5), marks=pytest.mark.slow) for name in models.POSTERIORS),
    ],
)
def test_reference_posterior(name, seeds, x64):
    model = models.posterior(name)
    if model is None:
        pytest.skip(models.NO_DATA)
    for seed in seeds:
        mean_error, sd_error, rhat = models.errors(model, samplers.jaxmc_default(model)(seed)[0])
        assert mean_error < 4 and sd_error < 0.1 and rhat < 1.01
