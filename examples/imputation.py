"""Filling the gaps in a table, with the uncertainty that they leave.

python examples/imputation.py              simulated data
python examples/imputation.py table.csv    a header and numeric columns; needs pandas
"""

import sys

import numpy as np

from jaxmc.imputation import complete, impute

if len(sys.argv) > 1:
    import pandas

    data = pandas.read_csv(sys.argv[1], sep=None, engine="python", skipinitialspace=True)
    names = list(data.columns)
else:
    # Tall people are weighed less often, so the observed weights fall short of their mean of 70.
    rng = np.random.default_rng(0)
    names = ["height", "weight", "age"]
    covariance = [[0.01, 1.0, 0.0], [1.0, 144.0, 30.0], [0.0, 30.0, 100.0]]
    truth = [1.7, 70.0, 40.0]
    data = rng.multivariate_normal(truth, covariance, 400)
    print(f"Simulated, with the exact means {truth}")
    data[rng.random(400) < np.where(data[:, 0] > 1.7, 0.8, 0.05), 1] = np.nan
    data[rng.random(400) < 0.1, 2] = np.nan

result = impute(0, data, draws=2000)

table, means = np.asarray(data, float), result.draws["mean"]
columns = {
    "gaps": np.isnan(table).sum(0),
    "observed mean": np.nanmean(table, 0),
    "posterior mean": means.mean((0, 1)),
    "posterior sd": means.std((0, 1)),
}
print(f"{'':12}", *(f"{title:>14}" for title in columns))
for name, *values in zip(names, *columns.values(), strict=True):
    print(f"{name:12}", *(f"{value:14.5g}" for value in values))

for row in np.flatnonzero(np.isnan(table).any(1))[:1]:
    print("\nThe first row with a gap, in three completed data sets:")
    for filled in complete(data, result, sets=3):
        print(f"{'':12}", *(f"{value:14.5g}" for value in np.asarray(filled)[row]))
