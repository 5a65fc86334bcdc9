"""How the time of a proof grows with a network's inputs, its width, its activation and a shrinking gap."""

import time
from itertools import pairwise

import jax
import numpy as np

import jaxordinal as jo

GAPS = 1, 0.1, 0.01
NETWORKS = [
    *((inputs, 64, "tanh") for inputs in (2, 4, 6, 8)),
    *((4, width, "tanh") for width in (16, 256)),
    *((4, 64, activation) for activation in ("relu", "gelu")),
]


def network_with_gap(inputs, width, gap, activation="tanh"):
    """A random network of two hidden layers and three logits, whose smallest gap on its box is about `gap`."""
    rng, sizes = np.random.default_rng(0), [inputs, width, width, 3]
    weights = [rng.normal(size=(rows, columns)) / np.sqrt(rows) for rows, columns in pairwise(sizes)]
    biases = [0.1 * rng.normal(size=size) for size in sizes[1:]]

    def network(x):
        for matrix, bias in zip(weights[:-1], biases, strict=False):
            x = getattr(jax.nn, activation)(x @ matrix + bias)
        return x @ weights[-1] + biases[-1]

    # Minima lie mostly on the box's faces, so half of the coordinates are drawn there.
    sampled = jo.sweep(network, jo.Points(rng.uniform(-2, 2, (1_000_000, inputs)).clip(-1, 1)), progress=False)
    biases[-1] = biases[-1] + (gap - sampled.min_gap) * np.arange(3)
    return network, jo.Box(-np.ones(inputs), np.ones(inputs))


def timed(function, box):
    start = time.perf_counter()
    return jo.certify(function, box), time.perf_counter() - start


def main():
    print(
        f"| Network | First call | {' | '.join(f'Gap of {gap}' for gap in GAPS)} |\n" + "|---" * (2 + len(GAPS)) + "|"
    )
    for inputs, width, activation in NETWORKS:
        cells = []
        for gap in GAPS:
            given = network_with_gap(inputs, width, gap, activation)
            cells += [] if cells else [f"{timed(*given)[1]:.2g} s"]
            proof, seconds = timed(*given)
            cells.append(f"{seconds:.2g} s, {proof.cells:,} cells" + ("" if proof.proven else ", undecided"))
        print(f"| {inputs}-{width}-{width}-3, {activation} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
