"""Rebuilding the plan and the components of a trained run, or training it again if it is outdated."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kallen.collision.callbacks import is_callback_description
from kallen.collision.integrand import CrossSection
from kallen.generation.card import Card
from kallen.generation.components import (
    EVENTS_PER_CALIBRATION_EVENT,
    Component,
    calibrate_components,
    create_components,
    divide_target,
    survey_fractions,
    train_components,
)
from kallen.generation.fingerprint import PROBE_RTOL, IntegrandFingerprint
from kallen.generation.plan import RunPlan, resolve_plan
from kallen.generation.trained_run import TrainedRun
from kallen.runtime.context import ExecutionContext
from kallen.training.objectives import TrainingTarget
from kallen.utils.errors import InputError


class RestoredPlan(NamedTuple):
    plan: RunPlan
    integrands: list[CrossSection]
    """With their initial channel weights."""
    is_outdated: bool
    """Whether the samplers do not fit `integrands`, because Kallen has changed since they were trained."""


def restore_plan(run: TrainedRun, keywords: Mapping[str, object]) -> RestoredPlan:
    """Return the stored plan of `run`, or a newly resolved one if it has none or is outdated.

    Raise `InputError` if `keywords` change a card key, a parameter, the PDF or a Python function.
    """
    card = run.read_stored_card(keywords)
    stored_plan = run.layout.restore_plan(card) if run.layout else None
    plan = stored_plan or resolve_plan(card)
    integrands = plan.create_integrands()
    is_outdated = _is_outdated(run, plan, integrands)
    if is_outdated and stored_plan:
        plan = resolve_plan(card)
        integrands = plan.create_integrands()
    return RestoredPlan(plan, integrands, is_outdated)


def restore_components(run: TrainedRun, components: Sequence[Component]) -> list[Component]:
    """Return the untrained `components` with the samplers and channel weights of `run`."""
    return [
        replace(component, integrand=component.integrand.restore_channel_weights(weight_state), sampler=sampler)
        for component, sampler, weight_state in zip(components, run.samplers, run.channel_weight_states, strict=True)
    ]


def retrain_run(
    run: TrainedRun, plan: RunPlan, integrands: Sequence[CrossSection], context: ExecutionContext
) -> TrainedRun:
    """Train the `integrands` of `plan` with the seed and the calibration size of the outdated `run`.

    Nothing else affects the result, so all shards get the same samplers.
    """
    logging.getLogger("kallen").warning(
        "The trained file is from a version of Kallen with another integrand or other phase-space channels. "
        "Training again from its card and seed %d; `kallen train FILE --output NEW` saves the result.",
        run.seed,
    )
    statistics = run.statistics
    target = TrainingTarget(
        EVENTS_PER_CALIBRATION_EVENT * math.ceil(statistics.count * run.efficiency),
        max(1e-3, statistics.error * statistics.count / statistics.absolute_sum),
    )
    components = [item.branch("retraining") for item in create_components(plan.process_ids, integrands, run.seed)]
    fractions, survey_count = survey_fractions(components, context)
    targets = divide_target(target, fractions)
    method = run.sampler.name if run.sampler.name in ("grid", "neural") else "auto"
    components, training_count = train_components(components, targets, method, context)
    return TrainedRun.from_components(
        IntegrandFingerprint.from_plan(plan, integrands),
        plan,
        components,
        calibrate_components(components, targets, context),
        run.calls + survey_count + training_count,
    )


def _is_outdated(run: TrainedRun, plan: RunPlan, integrands: Sequence[CrossSection]) -> bool:
    """Return whether `integrands` differ from the trained ones. Raise `InputError` if the caller has caused that."""
    stored = run.fingerprint
    current = IntegrandFingerprint.from_plan(plan, integrands, len(stored.probe_values))
    has_same_channels = len(integrands) == len(run.samplers) and all(
        sampler.space == integrand.space and weights.shape == integrand.channel_weight_state[1].shape
        for integrand, sampler, (_, weights) in zip(integrands, run.samplers, run.channel_weight_states)
    )
    if has_same_channels and not stored.describe_difference(current):
        return False
    stored_settings = replace(stored, probe_values=current.probe_values)
    _require_no_difference(replace(stored_settings, parameters=_derive_parameters(run, plan.card)), current)
    if not has_same_channels or stored_settings.describe_difference(current):
        return True
    # Only the probe differs. A Python function may explain that, but a cut function only sets values to zero.
    callback_keys = {key for key, value in run.card.items() if is_callback_description(value)}
    if not callback_keys or stored.probe_values.shape != current.probe_values.shape:
        return True
    is_nonzero = (stored.probe_values != 0) & (current.probe_values != 0)
    if callback_keys != {"cut"} or np.allclose(
        stored.probe_values[is_nonzero], current.probe_values[is_nonzero], PROBE_RTOL, 0
    ):
        _require_no_difference(stored, current)
    return True


def _require_no_difference(stored: IntegrandFingerprint, current: IntegrandFingerprint) -> None:
    if difference := stored.describe_difference(current):
        raise InputError(f"this run was trained for {difference}: use what it was trained with, or train again")


def _derive_parameters(run: TrainedRun, card: Card) -> str:
    """Return, as JSON, the model parameters that this version of Kallen derives from the stored card of `run`."""
    if hasattr(card.matrix_element, "param_card"):  # Its parameters are read from a directory, not derived.
        return run.fingerprint.parameters
    callbacks = {key: getattr(card, key) for key, value in run.card.items() if is_callback_description(value)}
    return json.dumps(run.read_stored_card(callbacks).process.parameters)
