"""The choices of a run plan that its card does not determine, in the form that a trained file stores.

With them a later version of Kallen builds the same integrands, whatever its heuristics would choose.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from kallen.collision.cuts import SubprocessCuts
from kallen.collision.subprocess_group import SubprocessGroup
from kallen.generation.beam_selection import resolve_beams
from kallen.generation.card import MAX_PROCESS_ID, Card
from kallen.generation.plan import ComponentPlan, RunPlan, create_integrand_settings, create_provider, log_plan
from kallen.generation.plan_validation import select_subprocesses, validate_sampling_keys
from kallen.phasespace.base import PhaseSpaceMap
from kallen.processes.expansion import Reaction
from kallen.processes.subprocess import Subprocess
from kallen.serialization.registry import register_type
from kallen.serialization.state import State, StateReader, require, require_range


@register_type("group_layout")
@dataclass(frozen=True)
class GroupLayout:
    """A `SubprocessGroup` without its amplitudes and cuts."""

    subprocess_indices: tuple[int, ...]
    """Into `PlanLayout.subprocess_keys`."""
    is_mirrored: tuple[bool, ...]
    identical_legs: tuple[tuple[int, ...], ...]
    samples_helicities: bool
    phase_space: PhaseSpaceMap
    """With its initial channel weights, which the fingerprint uses."""

    def to_state(self) -> State:
        return {
            "subprocess_indices": self.subprocess_indices,
            "is_mirrored": self.is_mirrored,
            "identical_legs": self.identical_legs,
            "samples_helicities": self.samples_helicities,
            "phase_space": self.phase_space,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        indices = state.read("subprocess_indices", tuple[int, ...])
        is_mirrored = state.read("is_mirrored", tuple[bool, ...])
        require(0 < len(indices) == len(is_mirrored), "is_mirrored must have one entry for each of subprocess_indices")
        phase_space = state.read_object("phase_space", PhaseSpaceMap)
        identical_legs = state.read("identical_legs", tuple[tuple[int, ...], ...])
        legs = [leg for leg_set in identical_legs for leg in leg_set]
        require_range("identical_legs", legs, 2, len(phase_space.masses) - 1)
        require(len(set(legs)) == len(legs) and all(identical_legs), "identical_legs must be disjoint, non-empty sets")
        return cls(indices, is_mirrored, identical_legs, state.read("samples_helicities", bool), phase_space)

    def fits_subprocesses(self, members: Sequence[Subprocess]) -> bool:
        """Return whether the map and the folded legs are valid for `members`."""
        try:
            for member in members:
                self.phase_space.validate_subprocess(member)
        except ValueError:
            return False
        return all(len({member.pdg[leg] for leg in legs}) == 1 for legs in self.identical_legs for member in members)


@register_type("component_layout")
@dataclass(frozen=True)
class ComponentLayout:
    process_id: int
    groups: tuple[GroupLayout, ...]

    def to_state(self) -> State:
        return {"process_id": self.process_id, "groups": self.groups}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        require_range("process_id", process_id := state.read("process_id", int), 0, MAX_PROCESS_ID)
        groups = state.read_objects("groups", GroupLayout)
        maps = [group.phase_space for group in groups]
        map_kinds = {(type(item), item.axis_count, len(item.masses), item.beam_energies) for item in maps}
        require(len(map_kinds) == 1, "groups must have phase-space maps of one type, with equal axes, legs and beams")
        return cls(process_id, groups)


@register_type("plan_layout")
@dataclass(frozen=True)
class PlanLayout:
    subprocess_keys: tuple[str, ...]
    """All subprocesses of the plan, with those that are folded into a mirror image or closed by the cuts."""
    samples_flavours: bool
    components: tuple[ComponentLayout, ...]

    @classmethod
    def from_plan(cls, plan: RunPlan) -> Self:
        indices = {subprocess: index for index, subprocess in enumerate(plan.subprocesses)}

        def describe_group(group: SubprocessGroup) -> GroupLayout:
            return GroupLayout(
                tuple(indices[member] for member in group.subprocesses),
                group.is_mirrored,
                tuple(map(tuple, group.identical_legs)),
                bool(group.provider.helicity_counts),
                group.phase_space,
            )

        components = (
            ComponentLayout(item.process_id, tuple(map(describe_group, item.groups))) for item in plan.components
        )
        keys = tuple(_format_reaction(subprocess.reaction) for subprocess in plan.subprocesses)
        return cls(keys, plan.settings.samples_flavours, tuple(components))

    def to_state(self) -> State:
        return {
            "subprocess_keys": self.subprocess_keys,
            "samples_flavours": self.samples_flavours,
            "components": self.components,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        keys = state.read("subprocess_keys", tuple[str, ...])
        components = state.read_objects("components", ComponentLayout)
        indices = [index for item in components for group in item.groups for index in group.subprocess_indices]
        require_range("subprocess_indices", indices, 0, len(keys) - 1)
        require(0 < len(indices) == len(set(indices)), "subprocess_indices is empty or has an index twice")
        return cls(keys, state.read("samples_flavours", bool), components)

    def restore_plan(self, card: Card) -> RunPlan | None:
        """Return the plan of `card` with this layout, or None if the card has other subprocesses."""
        beams = resolve_beams(card)
        validate_sampling_keys(card, beams)
        subprocesses_by_key = {
            _format_reaction(subprocess.reaction): subprocess
            for process_subprocesses in select_subprocesses(card, beams)
            for subprocess in process_subprocesses
        }
        if sorted(subprocesses_by_key) != sorted(self.subprocess_keys) or card.cuts is None:
            return None
        if card.has_callbacks and not self.samples_flavours:
            return None
        subprocesses, components = tuple(subprocesses_by_key[key] for key in self.subprocess_keys), []
        for component in self.components:
            groups = []
            for group in component.groups:
                members = tuple(subprocesses[index] for index in group.subprocess_indices)
                if not group.fits_subprocesses(members):
                    return None
                provider = create_provider(card, beams, members, "sampled" if group.samples_helicities else "exact")
                cuts = SubprocessCuts(card.cuts, members[0])
                groups.append(
                    SubprocessGroup(members, provider, cuts, group.phase_space, group.is_mirrored, group.identical_legs)
                )
            components.append(ComponentPlan(component.process_id, tuple(groups)))
        log_plan(card, beams, card.cuts, len(subprocesses), sum(len(item.groups) for item in components))
        settings = create_integrand_settings(card, beams, self.samples_flavours)
        return RunPlan(card, settings, card.cuts, subprocesses, tuple(components))


def _format_reaction(reaction: Reaction) -> str:
    """Return the PDG numbers of `reaction` in leg order, such as "2 -2 > (23 > -11 11) 21". Files store this text."""
    final = (f"({_format_reaction(decay)})" if decay else pdg for pdg, decay in zip(reaction.final, reaction.decays))
    return " ".join(map(str, [*reaction.initial, ">", *final]))
