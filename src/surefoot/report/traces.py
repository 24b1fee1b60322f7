"""What the trace viewer is given: rollouts cut into spans, so that it needs no offsets."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import msgspec

from surefoot.records.runs import BASE, Rollout
from surefoot.report.scores import Score
from surefoot.report.summary import Summary

MAX_BYTES = 40 << 20
"""Of traces in one page. Past it, samples whose answer flipped come first."""


def samples(summary: Summary) -> tuple[list[bytes], int]:
    """The JSON of each sample that fits, and how many there are in all."""
    grouped: defaultdict[tuple[str, str, int], list[Score]] = defaultdict(list)
    for each in summary.scores:
        grouped[each.key].append(each)
    problems, chosen, size = summary.folder.problems(), {}, 0
    for key, scores in sorted(grouped.items(), key=lambda item: not _flipped(item[1])):
        rollouts = {each.method: summary.folder.rollout_at(each.offset) for each in scores}
        problem = problems.get(key[:2])
        chosen[key] = msgspec.json.encode(
            {
                **dict(zip(("benchmark", "id", "sample"), key, strict=True)),
                "problem": problem and problem.problem,
                "answer": problem and problem.answer,
                "rollouts": {name: _shown(rollout, rollouts.get(BASE)) for name, rollout in rollouts.items()},
            }
        )
        if (size := size + len(chosen[key])) > MAX_BYTES:
            break
    return [chosen[key] for key in grouped if key in chosen], len(grouped)


def _flipped(scores: list[Score]) -> bool:
    changed = any(each.same_as_base is False and each.method != BASE for each in scores)
    return changed or len({each.right for each in scores}) > 1


def _shown(rollout: Rollout, base: Rollout | None) -> dict[str, Any]:
    own = rollout.text[: rollout.injected[0][0]] if rollout.injected else rollout.text
    shared = commonprefix([own, base.text]) if base else ""
    return {
        **{
            name: getattr(rollout, name)
            for name in ("verdict", "given", "finish", "tokens", "warnings", "same_as_base")
        },
        "shared": len(shared.encode("utf-16-le")) // 2,  # as the browser counts
        "spans": list(_spans(rollout)),
    }


def _spans(rollout: Rollout) -> Iterator[list[Any]]:
    """Each is a kind and its content. A decision or a probe follows the text that led to it."""
    text = rollout.text
    notes: defaultdict[int, list[list[Any]]] = defaultdict(list)
    for at, said, finding in rollout.probes:
        notes[min(at, len(text))].append(["probe", [said, finding]])
    injections = {start for start, _ in rollout.injected}
    kinds = {}
    for mark in rollout.marks:
        # An exit may have cut the sentence that was judged last.
        cut = min([len(text), *(start for start in injections if mark.start <= start < mark.end)])
        start, end = min(mark.start, cut), min(mark.end, cut)
        notes[end].append(["mark", mark])
        if end > start:
            kinds[start] = end, "onset"
    kinds |= {start: (end, "injected") for start, end in rollout.injected}
    edges = sorted({0, len(text), *notes, *kinds, *(end for end, _ in kinds.values())})
    until, kind = 0, "text"
    yield from notes.get(0, ())
    for start, end in pairwise(edges):
        until, kind = kinds.get(start) or ((until, kind) if start < until else (0, "text"))
        yield [kind, text[start:end]]
        yield from notes.get(end, ())
