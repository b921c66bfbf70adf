"""Fill in docs/benchmarks.md and draw docs/speed.svg from docs/benchmarks.json: `make benchmarks`.

On the page, a comment opens each generated block and says what goes in it: `machine`, `summary`, or `table` or
`described table` with patterns for the names of cases.
"""

import json
import math
import re
import statistics
from fnmatch import fnmatch
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- (machine|summary|table|described table)(?:: (.*?))? -->\n).*?(<!-- end -->)", re.S)

# What the chart shows: a job, its case, a peer that does the same job, and what users call that peer.
HEADLINES = [
    ("HunyuanVideo's sliding tile attention", "sta-hunyuan", "fastvideo-kernel", "fastvideo-kernel"),
    ("Neighborhood attention, sliding 3-D", "na3d-sliding", "FlexAttention", "FlexAttention"),
    ("Wan's sparse attention, training", "vsa-720p-train", "fastvideo-kernel", "fastvideo-kernel"),
    ("Dense attention, 32,768 tokens", "dense-long", "cuDNN", "cuDNN"),
    ("The same in 8 bits", "8bit-dense-long", "sageattention", "SageAttention 1"),
    ("int4 layer, one row", "int4-8192x8192-m1", "tinygemm", "quanto's kernel"),
    ("Llama 3 8B in int4, in a CUDA graph", "llama-graph", "tinygemm", "quanto's kernel"),
    ("FLUX block in int8", "flux-int8", "optimum-quanto, int8", "optimum-quanto"),
    ("MinkUNet inference", "minkunet", "spconv-triton", "spconv-triton"),
]


def duration(milliseconds):
    unit, size = ("µs", 1e-3) if milliseconds < 0.9995 else ("ms", 1) if milliseconds < 999.5 else ("s", 1e3)
    return f"{milliseconds / size:.3g} {unit}"


def speedup(case, peer):
    return round(case["peers"][peer]["ms"] / case["ms"], 2)


def timed_peers(cases):
    return dict.fromkeys(name for case in cases for name, peer in case["peers"].items() if "ms" in peer)


def markdown(rows, words):
    """The first `words` columns hold text, and the others numbers."""
    rule = ["---"] * words + ["--:"] * (len(rows[0]) - words)
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], rule, *rows[1:]))


def with_memory(text, figures):
    return f"{text}, {figures['peak_bytes'] / 2**20:.0f} MiB" if "peak_bytes" in figures else text


def peer_cell(case, name):
    peer = case["peers"].get(name, {})
    if "ms" not in peer:
        return "failed" if peer and "not installed" not in peer["skipped"] else ""
    ratio = speedup(case, name)
    return with_memory(f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x**", peer)


def floor_cell(case):
    return duration(max(case["copy_ms"], case["matrix_ms"])) if "copy_ms" in case else ""


def table(cases, described):
    columns = {
        "Case": [f"`{case['case']}`" for case in cases],
        "What": [case["description"] * described for case in cases],
        "Path": [case.get("path", "") for case in cases],
        "Time": [with_memory(duration(case["ms"]), case) for case in cases],
        "Floor": [floor_cell(case) for case in cases],
        **{name: [peer_cell(case, name) for case in cases] for name in timed_peers(cases)},
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return markdown([list(columns), *zip(*columns.values(), strict=True)], list(columns).index("Time"))


def summary(cases):
    rows = [["Peer", "Worst case", "Cases", "Lost", "Worst", "Median", "Best", "Largest difference"]]
    for name in timed_peers(cases):
        timed = [case for case in cases if "ms" in case["peers"].get(name, {})]
        ratios = {case["case"]: speedup(case, name) for case in timed}
        counts = len(ratios), sum(ratio < 1 for ratio in ratios.values())
        spread = (f"{pick(ratios.values()):.2f}x" for pick in (min, statistics.median, max))
        differences = [each for case in timed if (each := case["peers"][name].get("difference")) is not None]
        difference = f"{max(differences):.0e}" if differences else ""
        rows.append([name, f"`{min(ratios, key=ratios.get)}`", *map(str, counts), *spread, difference])
    return markdown(rows, 2)


def matching(cases, patterns):
    return [case for pattern in patterns.split() for case in cases if fnmatch(case["case"], pattern)]


def page(text, report):
    def filled(block):
        opening, kind, patterns, closing = block.groups()
        if kind == "machine":
            versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
            content = f"Measured on an {report['card']} with CUDA {report['cuda']}: {versions}.\n"
        elif kind == "summary":
            content = summary(report["cases"])
        else:
            content = table(matching(report["cases"], patterns), kind == "described table")
        return f"{opening}\n{content}\n{closing}"

    return BLOCK.sub(filled, text)


def chart(report):
    cases = {case["case"]: case for case in report["cases"]}
    bars = [(job, speedup(cases[case], peer), rival) for job, case, peer, rival in HEADLINES]
    left, top, pitch, longest = 270, 40, 28, 340
    unit, bottom = longest / math.ceil(max(ratio for _, ratio, _ in bars)), top + pitch * len(bars)
    size = f'width="{left + longest + 170}" height="{bottom + 26}"'
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">',
        f'<rect {size} fill="white"/>',
        f'<text x="12" y="24" font-weight="bold">Speed-up on an {escape(report["card"])}</text>',
    ]
    for index, (job, ratio, rival) in enumerate(bars):
        y, width = top + pitch * index, round(unit * ratio)
        shapes += [
            f'<text x="{left - 10}" y="{y + 15}" text-anchor="end">{escape(job)}</text>',
            f'<rect x="{left}" y="{y}" width="{width}" height="20" fill="#4a90b8"/>',
            f'<text x="{left + width + 8}" y="{y + 15}">{ratio:.1f}x {escape(rival)}</text>',
        ]
    shapes += [
        f'<path d="M{round(left + unit)} {top - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{round(left + unit)}" y="{bottom + 16}" text-anchor="middle">1x</text>',
    ]
    return "\n".join([*shapes, "</svg>\n"])


def published():
    """The text of each file."""
    report = json.loads((DOCS / "benchmarks.json").read_text("utf-8"))
    return {"benchmarks.md": page((DOCS / "benchmarks.md").read_text("utf-8"), report), "speed.svg": chart(report)}


if __name__ == "__main__":
    for name, text in published().items():
        (DOCS / name).write_text(text, "utf-8")
