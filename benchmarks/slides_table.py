"""Reproduce the table of calls of arXiv 2001.05486, and its annulus: python -m benchmarks.slides_table [SAMPLER ...]

Each entry has the number of calls, including training, that reaches a relative error of 1e-4 (1e-5 for the polynomial),
and the true relative error. † marks a result that is flagged unreliable or is wrong by more than five standard errors,
and ">" one that reached `max_calls`.
"""

import sys

import numpy as np

import kallen
from benchmarks.functions import ANNULUS, build_iflow_cases

MAX_CALLS, MAX_FLOW_CALLS = 50_000_000, 5_000_000
"""A flow trains on every call, so a higher limit would take hours on a CPU."""
PUBLISHED_ROWS = [  # VEGAS, Foam and i-flow, with the marks of J. Isaacson's slides (Argonne, 18 May 2023).
    "164,436 | 6,259,812 | 2,310,000",
    "631,874 | 24,094,679 | 2,285,000",
    "1,299,718 | > 50,000,000 † | 3,095,000",
    "2,772,216 | > 50,000,000 † | 7,230,000",
    "421,475 | 5,619,646 | 2,225,000",
    "24,139,889 | 21,821,075 | 8,220,000",
    "> 50,000,000 † | > 50,000,000 | 19,460,000",
    "993,294 † | > 50,000,000 † | 32,145,000 †",
    "43,367,192 | 17,499,823 | 23,105,000",
    "4,981,080 † | 11,219,498 | 17,435,000",
    "152,957 | 5,290,142 | 685,000",
    "42,756,678 | > 50,000,000 | 585,000",
    "> 50,000,000 | > 21,505,000 * | 685,000",
    "> 50,000,000 † | > 10,235,000 * | 1,145,000",
]


def find_best_call_count(row):
    """Return the smallest unmarked call count in the published `row`, or i-flow's count if all are marked."""
    entries = row.replace(",", "").split(" | ")
    return min([int(entry) for entry in entries if entry.isdigit()] or [int(entries[-1].split()[0])])


def measure_entry(case, sampler):
    """Integrate `case` with `sampler`. Return the call count and the text of the table cell."""
    rtol = 1e-5 if case.name == "Polynomial" else 1e-4
    max_calls = MAX_FLOW_CALLS if sampler in ("coupling", "maf") else MAX_CALLS
    result = kallen.integrate(
        case.f, case.bounds, rtol=rtol, max_calls=max_calls, call_cost=1e-3, sampler=sampler, seed=1
    )
    is_wrong = not result.reliable or abs(result.value - case.exact_integral) > 5 * result.error
    marks = "> " * (not result.converged), " †" * bool(is_wrong)
    return result.calls, f"{marks[0]}{result.calls:,}{marks[1]} ({result.value / case.exact_integral - 1:+.0e})"


def measure_annulus_acceptance(sampler):
    """Return the fraction of points inside the annulus, and the training calls (at most 5 million, as published)."""
    options = {"rtol": 0, "max_calls": 8_000_000, "call_cost": 1e-3, "sampler": sampler, "seed": 1}
    result = kallen.integrate(ANNULUS.f, ANNULUS.bounds, **options)
    training_call_count = max(step.calls for step in result.history if step.training)
    return ANNULUS.f(result.sampler.sample(100_000, seed=2)[0]).mean(), training_call_count


if __name__ == "__main__":
    samplers, call_ratios = sys.argv[1:] or ["vegas", "foam", "coupling", "auto"], []
    print(f"| Function | Axes | VEGAS | Foam | i-flow | {' | '.join(f'Kallen {name}' for name in samplers)} |")
    print("|---" * (5 + len(samplers)) + "|")
    for case, published in zip(build_iflow_cases(), PUBLISHED_ROWS, strict=True):
        call_counts, texts = zip(*(measure_entry(case, sampler) for sampler in samplers))
        call_ratios.append(np.array(call_counts) / find_best_call_count(published))
        print(f"| {case.name} | {case.axis_count} | {published} | {' | '.join(texts)} |", flush=True)
    for name, ratios in zip(samplers, np.transpose(call_ratios)):
        print(
            f"\n{name}: {np.exp(np.log(ratios).mean()):.3f} of the best published call count on average, "
            f"{ratios.max():.2f} at most"
        )
    if "coupling" in samplers:
        print(
            "\nAnnulus: {:.1%} of the flow's points inside, after {:,} calls (published: 89.6%)".format(
                *measure_annulus_acceptance("coupling")
            )
        )
