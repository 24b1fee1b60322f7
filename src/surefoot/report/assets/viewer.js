"use strict";
// Text from a run only ever enters the page as text nodes.
const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);
const right = (rollout) => rollout.verdict === "correct";
const length = (rollout) => rollout.spans.reduce((sum, [, it]) => sum + (typeof it === "string" ? it.length : 0), 0);
const FILTERS = {
  all: () => true,
  flipped: (base, other) => right(base) !== right(other),
  lost: (base, other) => right(base) && !right(other),
  gained: (base, other) => !right(base) && right(other),
  changed: (_, other) => other.same_as_base === false,
  steered: (base, other) => other.shared < Math.max(length(base), length(other)),
  capped: (base, other) => base.finish === "length" || other.finish === "length",
};

function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children);
  return made;
}

function decision(mark) {
  const headline = [mark.outcome && mark.outcome !== "applied" ? `${mark.action} (${mark.outcome})` : mark.action];
  if (mark.recheck === null) headline.push(mark.reason);
  else headline.push(mark.vote === null ? "no vote" : `vote ${mark.vote.toFixed(2)}`);
  if (mark.p_unnecessary !== mark.vote) headline.push(`estimate ${mark.p_unnecessary.toFixed(2)}`);
  const classes = `note mark ${mark.outcome === "applied" ? "applied" : ""}`;
  if (mark.recheck === null) return element("div", classes, headline.join(" · "));
  const neighbours = mark.neighbours.map(([id, label, score, text]) =>
    element("li", "", element("span", label, label), ` ${id} (${score})`, text ? element("p", "", text) : ""),
  );
  return element(
    "details",
    classes,
    element("summary", "", headline.join(" · ")),
    element("p", "", `Why: ${mark.reason}.`, neighbours.length ? " The nearest past rechecks:" : ""),
    element("ol", "", ...neighbours),
  );
}

function showSide(section, name, rollout, shared) {
  const { total, thinking, injected, probe } = rollout.tokens;
  const counts = [`${total} tokens`, `${thinking} thinking`, injected && `${injected} injected`];
  counts.push(probe && `${probe} in probes`, rollout.finish === "length" && "hit the cap");
  const verdict = element("span", rollout.verdict, rollout.verdict.replace("_", " "));
  const header = element(
    "header",
    "",
    element("h3", "", `${name}: `, verdict, rollout.given && ` (${rollout.given.slice(0, 200)})`),
    element("div", "caption", counts.filter(Boolean).join(" · ")),
    ...rollout.warnings.map((warning) => element("div", "warning", warning)),
  );
  const trace = element("div", "trace");
  trace.tabIndex = 0;
  let at = 0;
  let fork = null;
  const part = () => trace.append((fork = element("div", "fork", "they part here")));
  for (const [kind, content] of rollout.spans) {
    if (kind === "mark") trace.append(decision(content));
    else if (kind === "probe") trace.append(element("div", "note probe", `probe · ${content[1]} · ${content[0]}`));
    else {
      const same = Math.max(shared - at, 0);
      if (same) trace.append(element("span", `words ${kind} shared`, content.slice(0, same)));
      if (same < content.length) {
        if (!fork && shared) part();
        trace.append(element("span", `words ${kind}`, content.slice(same)));
      }
      at += content.length;
    }
  }
  section.replaceChildren(header, trace);
  return () => fork && trace.scrollTo(0, fork.offsetTop - trace.clientHeight / 3);
}

function showSample() {
  const chooser = byId("sample");
  const sample = chooser.value === "" ? null : run.samples[chooser.value];
  byId("previous").disabled = chooser.selectedIndex < 1;
  byId("next").disabled = chooser.selectedIndex >= chooser.length - 1;
  if (!sample) {
    byId("problem").textContent = "No sample matches.";
    for (const side of ["left", "right"]) byId(side).replaceChildren();
    return;
  }
  byId("problem").textContent =
    sample.problem === null
      ? `${sample.id}. This run was stored without its problems.`
      : `${sample.problem}\n\n${sample.answer ? `Reference: ${sample.answer}` : "No reference."}`;
  const method = byId("method").value;
  const other = sample.rollouts[method];
  const scrolls = [
    showSide(byId("left"), "base", sample.rollouts.base, other.shared),
    showSide(byId("right"), method, other, other.shared),
  ];
  for (const scroll of scrolls) scroll();
}

function listSamples() {
  const chooser = byId("sample");
  const before = chooser.value;
  const method = byId("method").value;
  let paired = 0;
  chooser.replaceChildren();
  run.samples.forEach(({ benchmark, id, sample, rollouts }, index) => {
    const [base, other] = [rollouts.base, rollouts[method]];
    if (!base || !other) return;
    paired += 1;
    if (!FILTERS[byId("filter").value](base, other)) return;
    const flip = right(base) === right(other) ? "" : right(other) ? " (gained)" : " (lost)";
    const name = `${benchmark} · ${id}${sample ? ` #${sample + 1}` : ""}${flip}`;
    chooser.add(new Option(name, index, false, String(index) === before));
  });
  byId("count").textContent = `${chooser.length} of ${paired}`;
  showSample();
}

function step(by) {
  byId("sample").selectedIndex += by;
  showSample();
}

for (const name of run.methods.length ? run.methods : ["base"]) {
  byId("method").add(new Option(name, name, false, name === "default"));
}
byId("method").addEventListener("change", listSamples);
byId("filter").addEventListener("change", listSamples);
byId("sample").addEventListener("change", showSample);
byId("previous").addEventListener("click", () => step(-1));
byId("next").addEventListener("click", () => step(1));
listSamples();
