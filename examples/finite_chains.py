"""Problems on finite Markov chains, each answer beside its closed form."""

import numpy as np

from jaxmc import markov


def show(what, answer, exact):
    answer, exact = ((np.round(np.ravel(x) + 0, 6) + 0).tolist() for x in (answer, exact))
    print(f"  {what:48}{answer}   exact {exact}")


def rotation(size, by):
    return np.roll(np.eye(size), by, axis=1)


def closed_classes(P):
    return sum(group.recurrent for group in markov.communicating_classes(P))


print("Composition can lose irreducibility and aperiodicity")
P1 = [[0, 1, 0], [0, 0, 1], [0.5, 0, 0.5]]
P2 = [[0, 0, 1], [1, 0, 0], [0, 0.5, 0.5]]
show("stationary law of P1", markov.stationary(P1), [0.25, 0.25, 0.5])
show("stationary law of P2", markov.stationary(P2), [0.25, 0.25, 0.5])
show("rate of P1", 1 - markov.spectral_gap(P1), 0.5**0.5)
show("closed classes of P1 P2", closed_classes(markov.compose(P1, P2)), 2)
show("spectrum of their mixture", markov.spectrum(markov.mixture(P1, P2)), [1, -0.5, 0])
A = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [0, 1, 0, 1], [1, 0, 1, 0]]) / 2
B = np.array([[0, 1, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [1, 0, 0, 1]]) / 2
periods = [markov.period(P) for P in (A, B, markov.compose(A, B))]
show("periods of A, B and A B", periods, [1, 1, 2])
periods = [markov.period(markov.mixture(rotation(n, 1), rotation(n, -1))) for n in (3, 4)]
show("periods of mixed rotations of 3 and 4 states", periods, [1, 2])

print("\nA random walk is irreducible if the support is connected")
cells = (np.arange(40) + 0.5) / 10
steps = markov.mixture(*(rotation(60, by) for by in range(-9, 10)))  # shorter than 1
connected, split = np.pad(cells < 4, 10), np.pad((cells < 1) | (cells > 3), 10)
for name, support, exact in (("(0, 4)", connected, 1), ("(0, 1) and (3, 4)", split, 2)):
    walk = markov.metropolis_hastings(support, steps)
    show(f"closed classes on {name}", closed_classes(walk), exact)
show(
    "period on (0, 4)", markov.period(markov.metropolis_hastings(connected, steps)[10:50, 10:50]), 1
)

print("\nGibbs on two bits, with correlation rho")
joint, rho = np.array([[0.1, 0.2], [0.3, 0.4]]), 126**-0.5
show("stationary law", markov.stationary(markov.gibbs(joint)), joint)
show("spectrum of the systematic scan", markov.spectrum(markov.gibbs(joint)), [1, rho**2, 0, 0])
exact = [1, (1 + rho) / 2, (1 - rho) / 2, 0]
show("spectrum of the random scan", markov.spectrum(markov.gibbs(joint, "random")), exact)
show("closed classes if the bits must agree", closed_classes(markov.gibbs(np.eye(2))), 2)

print("\nTwo fair bits that agree with probability 0.999 mix slowly")
p, rho = 0.999, 0.998
sweep = markov.gibbs([[p, 1 - p], [1 - p, p]], blocks=[1, 0])
first_bit = sweep[::2].reshape(2, 2, 2).sum(-1)
show("spectrum of the first bit's chain", markov.spectrum(first_bit), [1, rho**2])
later = markov.compose(*[first_bit] * 100)[:, 1]
show("P(bit is 1) 100 sweeps after 0, and after 1", later, [(1 - rho**200) / 2, (1 + rho**200) / 2])
show("sweeps to a distance of 0.01", markov.mixing_time(first_bit, 0.01), 978)

print("\nThe spectrum of the independence sampler")
target, proposal = [0.4, 0.3, 0.2, 0.1], [0.25] * 4
P = markov.metropolis_hastings(target, proposal)
show("eigenvalues", markov.spectrum(P), markov.independence_eigenvalues(target, proposal))
show("Doeblin constant", markov.doeblin(P), 0.625)
show(
    "worst distance after 1 to 3 steps", markov.total_variation(P, 3)[1:], 0.6 * 0.375 ** np.r_[1:4]
)

print("\nUniform ergodicity is inherited")
stay, beta = np.eye(4), markov.doeblin(P)
mixed = markov.mixture(P, stay, weights=[0.3, 0.7])
show("Doeblin constant of 0.3 P + 0.7 I", markov.doeblin(mixed), 0.3 * beta)
swaps = markov.metropolis_hastings(target, rotation(4, 2))
show("that of a reducible chain R", markov.doeblin(swaps), 0)
inherits = [markov.doeblin(markov.compose(*pair)) >= beta for pair in ((P, swaps), (swaps, P))]
show("whether P R and R P have at least that of P", inherits, [1, 1])
show(
    "those of P1 cubed, and of any power of P1 P2",
    [markov.doeblin(P1, 3), markov.doeblin(markov.compose(P1, P2), 99)],
    [0.375, 0],
)

print("\nGibbs is Metropolis-Hastings that always accepts")
redraws = [markov.gibbs(joint, blocks=[axis]) for axis in (0, 1)]
largest = max(np.nanmax(abs(markov.log_ratios(joint, redraw))) for redraw in redraws)
show("largest log ratio", largest, 0)
as_metropolis = markov.compose(*(markov.metropolis_hastings(joint, redraw) for redraw in redraws))
show("largest difference from the Gibbs matrix", abs(as_metropolis - markov.gibbs(joint)).max(), 0)
