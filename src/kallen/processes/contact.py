"""Contact reactions, which have no diagrams in the model and need an external matrix element."""

import itertools
from collections.abc import Iterator, Sequence

from kallen.models.colour_algebra import Links
from kallen.models.colour_tensors import SLOT_COUNTS
from kallen.models.model import Vertex
from kallen.processes.diagrams import Diagrams, Fusion, Line


class ContactDiagram(Diagrams):
    """One vertex that joins all legs. It has no Feynman rule, and tells the phase space that no pole is known."""

    def get_root_lines(self, leg: int) -> list[Line]:
        legs = [None if index == leg else Line(1 << index, pdg) for index, pdg in enumerate(self._particles)]
        fusion = Fusion(Vertex(self._particles, (0,) * len(self._model.order_names), ()), tuple(legs))
        return [
            Line(self._full_mask ^ 1 << leg, self._model[self._particles[leg]].antiparticle, self._max_orders, [fusion])
        ]


def enumerate_colour_flows(colours: Sequence[int], systems: Sequence[tuple[int, int]] = ()) -> Iterator[Links]:
    """Yield every colour flow that joins incoming particles with the representations `colours`.

    For each (mask, representation) in `systems`, the legs in the mask must leave that representation's lines open.
    """
    columns, rows = (
        [leg for leg, colour in enumerate(colours) for _ in range({triplet: 1, 8: 1, 2 * triplet: 2}.get(colour, 0))]
        for triplet in (-3, 3)
    )
    flows: set[Links] = set()  # The two indices of a sextet give each flow twice.
    for permutation in itertools.permutations(rows) if len(rows) == len(columns) else ():
        links = list(zip(columns, permutation))
        if (
            (flow := frozenset(links)) not in flows
            and all(a != b for a, b in links)
            and all(
                sum(mask >> a & 1 != mask >> b & 1 for a, b in links) == SLOT_COUNTS[colour] for mask, colour in systems
            )
        ):
            flows.add(flow)
            yield flow
