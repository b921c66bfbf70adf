from __future__ import annotations

import functools
import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any

import typer

from ninjaless.cli import parameters, signals
from ninjaless.cli.output import check_forced_path, duration, errors, fail, out, table

FAMILIES = ("attention", "dense", "video-sparse", "8bit", "quant", "sparse", "jit", "models", "sweeps", "first-calls")
PUBLISHED = "published"


def bench(
    family: Annotated[
        str | None,
        typer.Argument(help=f"One of: {', '.join(FAMILIES)}; or {PUBLISHED}, for those in the manual. All by default."),
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", parser=parameters.path, metavar="FILE", help="Also write the figures here.")
    ] = None,
    case: Annotated[list[str] | None, typer.Option(help="Only cases whose name matches, such as 'na2d-*'.")] = None,
    mask_strategy: Annotated[
        Path | None,
        typer.Option(parser=parameters.file, metavar="FILE", help="HunyuanVideo's windows; adds a whole step."),
    ] = None,
    scan: Annotated[
        list[Path] | None,
        typer.Option(
            parser=parameters.file,
            metavar="FILE",
            help="A .npy point cloud; by default a simulated one. The sweeps take several.",
        ),
    ] = None,
) -> None:
    """Time the named cases beside the peers that are installed, and beside the hardware's floor."""
    if family not in (None, *FAMILIES, PUBLISHED):
        fail(f"FAMILY is {family!r}; use one of: {', '.join([*FAMILIES, PUBLISHED])}")
    if json_file and not json_file.parent.is_dir():
        fail(f"--json is {str(json_file)!r}, whose folder does not exist; create it first")
    if json_file and json_file.is_dir():
        fail(f"--json is {str(json_file)!r}, which is a folder; name a file")
    check_forced_path()

    from ninjaless.bench import cases, catalog, published, timing

    try:
        families = catalog.families(mask_strategy, scan or [])
        known = [each for name, listed in families.items() if family in (None, PUBLISHED, name) for each in listed()]
    except ValueError as error:
        fail(error)
    if family == PUBLISHED:
        known = [each for name in published.NAMES for each in known if each.name == name]
    chosen = [each for each in known if any(fnmatch(each.name, pattern) for pattern in case or ["*"])]
    if not chosen:
        fail(f"--case {case} matches none of: {', '.join(each.name for each in known)}")
    device = timing.default_device()
    if device.type != "cuda":
        fail("the benchmarks need an NVIDIA GPU and torch sees none; `ninjaless demo` runs anywhere")

    report: dict[str, Any] = cases.machine(device) | {"cases": []}
    for number, each in enumerate(chosen, 1):
        progress = functools.partial(errors.print, f"[{number}/{len(chosen)}]")
        report["cases"].append(cases.measure(each, device, progress, only_rivals=family == PUBLISHED))
        if json_file:  # after every case, so that a later failure loses none
            with signals.deferred():
                json_file.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    _show(report)


def _memory(figures: dict[str, Any]) -> str:
    return f"{figures['peak_bytes'] / 2**20:.0f} MiB" if "peak_bytes" in figures else ""


def _show(report: dict[str, Any]) -> None:
    out.print(f"{report['card']}; " + ", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    results, skipped = table(["case", "run by"], ["time", "over ours", "difference", "peak memory"]), {}
    for case in report["cases"]:
        others, path = dict(case["peers"]), ""
        if "path" in case:
            floor, bound = max((case["copy_ms"], "floor: memory"), (case["matrix_ms"], "floor: tensor cores"))
            others[bound], path = {"ms": floor}, f", {case['path']} path"
        results.add_row(case["case"], f"ninjaless{path}", duration(case["ms"]), "", "", _memory(case))
        for name, peer in others.items():
            if "skipped" in peer:
                skipped[name] = peer["skipped"]
                continue
            difference = f"{peer['difference']:.0e}" if "difference" in peer else ""
            results.add_row(
                "", name, duration(peer["ms"]), f"{peer['ms'] / case['ms']:.2f}x", difference, _memory(peer)
            )
    out.print(results)
    for name, reason in skipped.items():
        out.print(f"Skipped {name}: {reason}")
