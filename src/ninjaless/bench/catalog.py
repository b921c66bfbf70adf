"""All the cases, by family."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from ninjaless.bench import (
    attention,
    attention_sweep,
    dense,
    diffusers_models,
    eight_bit,
    first_calls,
    jit,
    models,
    quant,
    sparse,
    video_sparse,
)
from ninjaless.bench.cases import Case


def families(mask_strategy: Path | None, scans: Sequence[Path]) -> dict[str, Callable[[], list[Case]]]:
    return {
        "attention": lambda: attention.cases(mask_strategy),
        "dense": dense.cases,
        "video-sparse": video_sparse.cases,
        "8bit": eight_bit.cases,
        "quant": quant.cases,
        "sparse": lambda: sparse.cases(*scans[:1]),
        "jit": jit.cases,
        "models": lambda: [*models.cases(), *diffusers_models.cases()],
        "sweeps": lambda: [*attention_sweep.cases(), *quant.sweep(), *sparse.sweep(scans)],
        "first-calls": first_calls.cases,
    }
