"""Filling the cache with what one run needs beyond the kernels: its amplitude programs and their instructions."""

from kallen.amplitudes.provider import BuiltInProvider
from kallen.generation.card import read_card
from kallen.generation.plan import resolve_plan
from kallen.generation.restoration import restore_plan
from kallen.generation.trained_run import load_trained_run
from kallen.utils.progress import ProgressCallback


def compile_amplitudes(source: str, progress: ProgressCallback) -> None:
    """Build and compile the amplitudes of `source`, a card or a trained file."""
    trained_run = load_trained_run(source)
    plan = restore_plan(trained_run, {})[0] if trained_run else resolve_plan(read_card(source, {}))
    for index, group in enumerate(plan.groups, 1):
        if isinstance(provider := group.provider, BuiltInProvider):
            for program in (provider.program, provider.resolved_program.program):
                selection = program.bytecode.execute
                selection.subroutine.load(selection.variants)
        progress("amplitudes", index, len(plan.groups))
