"""Table 1 of Long et al., "Self-Verification Dilemma" (arXiv 2602.03485), beside a run's own figures."""

from surefoot.records.runs import BASE
from surefoot.report.summary import Summary
from surefoot.report.tables import ALL, ReportTable, by_benchmark

METHODS = (BASE, "full-suppress", "paper")
_Row = tuple[float, float, float, int, int, int]
"""Each method's pass@1, and then each one's mean length."""

TABLE_1: dict[str, dict[str, _Row]] = {
    "Qwen3-8B": {
        "aime24": (74.58, 70.63, 72.92, 14605, 12734, 13296),
        "aime25": (67.71, 66.67, 70.00, 17133, 15713, 16086),
        "amc23": (95.62, 96.25, 98.75, 8091, 6564, 6893),
        "math500": (95.80, 95.20, 97.20, 4939, 3935, 4110),
        "olympiadbench": (80.42, 79.53, 79.82, 10480, 9540, 9739),
        ALL: (80.95, 79.56, 81.43, 11361, 10071, 10386),
    },
    "DeepSeek-R1-Distill-Qwen-7B": {
        "aime24": (57.50, 56.67, 58.75, 11237, 10105, 10478),
        "aime25": (39.38, 35.42, 36.46, 12489, 11221, 11680),
        "amc23": (91.25, 90.00, 90.63, 5401, 5067, 5145),
        "math500": (90.60, 87.20, 89.80, 3303, 2726, 2891),
        "olympiadbench": (69.00, 66.91, 67.95, 7913, 7002, 7183),
        ALL: (66.66, 64.21, 65.78, 8386, 7467, 7736),
    },
    "QwQ-32B": {
        "aime24": (79.17, 78.75, 83.33, 11237, 10105, 10478),
        "aime25": (68.54, 64.16, 65.63, 15811, 14133, 14908),
        "amc23": (97.50, 93.75, 95.00, 7542, 6526, 6719),
        "math500": (97.00, 95.60, 97.00, 4659, 3768, 3940),
        "olympiadbench": (81.90, 81.45, 83.53, 9602, 8454, 8710),
        ALL: (82.91, 81.21, 83.48, 10293, 8988, 9379),
    },
}
_SLIPS = {"QwQ-32B": " Its lengths for aime24 repeat those of DeepSeek-R1-Distill-Qwen-7B, which looks like a slip."}


def beside_the_paper(model: str, summary: Summary) -> ReportTable:
    name = model.rpartition("/")[2]
    published, rows = dict(TABLE_1.get(name, {})), []
    if summary.benchmarks.keys() != published.keys() - {ALL}:
        published.pop(ALL, None)
    for benchmark, methods in (by_benchmark(summary) | {ALL: summary.methods}).items():
        for number, method in enumerate(METHODS):
            if each := methods.get(method):
                theirs, change = ["–"] * 3, ""
                if row := published.get(benchmark):
                    saved = f"{row[3 + number] / row[3] - 1:+.1%}" if number else ""
                    theirs = [f"{row[number]:.1f}", f"{row[3 + number]:,}", saved]
                if pair := each.against_base:
                    span = pair.tokens_interval
                    change = f"{pair.tokens_change:+.1%}" + (f" ({span[0]:+.1%} to {span[1]:+.1%})" if span else "")
                ours = ["–" if each.accuracy is None else f"{100 * each.accuracy:.1f}", f"{each.tokens:,.0f}", change]
                rows.append(
                    [benchmark, method, f"{each.n:,}", *(c for two in zip(ours, theirs, strict=True) for c in two)]
                )
    header = ["Benchmark", "Method", "n", "Pass@1", "Published", "Tokens", "Published", "Change", "Published"]
    caption = "`paper` is EDS. Measured tokens include injected and discarded ones. The paper gives no intervals."
    return ReportTable(model, caption + _SLIPS.get(name, ""), header, rows, 2)
