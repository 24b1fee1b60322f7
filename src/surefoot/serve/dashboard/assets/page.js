// Fetch the figures, and show each section.

const REFRESH = 10_000;
const KINDS = { maths: "Mathematics", short: "Short answer", choice: "Multiple choice", call: "Tool call", code: "Code", open: "Open-ended", "": "Forwarded" };
const kindName = (kind) => KINDS[kind] ?? kind;
const modelName = (model) => model || "Unknown model";
const AUDIT = "Start the proxy with `--audit 0.05`.";

let key = ""; // in no storage, which an engine's own page at this origin could read
let asked = 0;
const drawn = new Map();

async function call(route, body) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(route, { headers, method: body ? "POST" : "GET", body: JSON.stringify(body), signal: AbortSignal.timeout(30_000) });
  const told = await response.json();
  if (!response.ok) throw Object.assign(new Error(told.error.message), { status: response.status });
  return told;
}

/** Draws a section again only if it has changed. A button with the focus stays, since the next may do something else. */
function show(id, ...children) {
  const [node, fresh] = [$(id), el("div", children)];
  const stops = () => [...node.querySelectorAll("summary, [tabindex]")];
  const focused = stops().indexOf(document.activeElement);
  if (drawn.get(id)?.isEqualNode(fresh) || (focused < 0 && node.contains(document.activeElement))) return;
  drawn.set(id, fresh.cloneNode(true));
  const open = [...node.querySelectorAll("details")].map((each) => each.open);
  node.replaceChildren(...fresh.childNodes);
  node.querySelectorAll("details").forEach((each, index) => (each.open ||= open[index]));
  stops()[focused]?.focus({ preventScroll: true });
}

/** A choice that is no longer on offer stays, so that a control never goes to another subject than was picked. */
function offer(id, options) {
  const chosen = $(id).selectedOptions[0];
  const gone = chosen && !options.some(([value]) => value === chosen.value) ? [[chosen.value, chosen.text]] : [];
  show(id, [...options, ...gone].map(([value, text]) => new Option(text, value)));
  if (chosen) $(id).value = chosen.value;
}

const figure = (big, ...rest) => el("p.figure", el("strong", big), el("span", rest));
const unknown = (words, advice) => [el("p.figure.none", el("strong", words)), el("p", prose(advice))];

const unsampled = (total) => total.unsampled && ` ${count(total.unsampled)} of the ${count(total.cut)} cut replies came while auditing was off, so for them this is a guess.`;

function saved({ total, saving, settings }) {
  const traffic = `${several(total.answers, "reply", "replies")} took ${brief(total.tokens)} tokens, and ${count(total.cut)} were cut.`;
  if (!total.answers) return unknown("No traffic yet", `Point a client at \`${new URL("../v1", location)}\`, and its replies will be counted here.`);
  if (!saving) {
    if (settings.shadow) return unknown("No estimate", "No request could have been steered. The reasons are below.");
    if (!total.cut) return unknown("Nothing was cut", `${traffic} The reasons are below.`);
    const next = settings.audit ? `The saving needs 10 audits, and has ${total.audits}.` : `${AUDIT} Ten audits give a first figure.`;
    return unknown("Not measured yet", `${traffic} ${next}`);
  }
  const how = {
    shadow: "This is an estimate from shadow: the lower end makes no probe, and the upper takes every probe to be sure.",
    control: `95% interval ${between(saving)}, against the control group.`,
    audits: `95% interval ${between(saving)}, from ${several(total.audits, "audit")}, whose own tokens count against it.`,
  };
  return [
    saving.by === "shadow" ? figure(between(saving), "of all traffic would be") : figure(percent(saving.value), "of all traffic"),
    el("p", how[saving.by]),
    el(
      "p.faint",
      traffic,
      saving.by === "audits" && ` Before audits, the saving is ${percent(total.found.saved.value)}.`,
      saving.by === "audits" && unsampled(total),
      total.uncounted && ` ${count(total.uncounted)} told no usage, so the share is a little high.`,
    ),
  ];
}

function changed({ total, settings }) {
  const range = floored(total.found.beyond_of_all);
  if (!range) {
    if (settings.shadow && !total.cut) return unknown("None", "Shadow changes no reply. To see what steering would change, run `surefoot audit` on a file of your requests.");
    if (total.answers && !total.cut) return unknown("None", "No thought was cut, so no answer was changed.");
    if (total.audits) return unknown("Not comparable", `None of ${several(total.audits, "audit")} could be compared by a rule. Give the proxy a \`--judge\`.`);
    if (total.dropped) return unknown("Not measured yet", `${several(total.dropped, "audit")} had to be dropped. The causes are below.`);
    return unknown("Not measured yet", settings.audit ? `${percent(settings.audit, 0)} of the replies that are cut will be audited.` : `${AUDIT} It lets some cut thoughts finish too, and compares the answers.`);
  }
  return [
    figure(percent(range.value), "of all answers, beyond the model’s own noise"),
    el("p", `95% interval ${between(range)}, from ${several(total.compared, "pair")} of answers.`),
    el(
      "p.faint",
      `${count(total.changed)} of the pairs differed. Noise alone would account for ${percent(total.found.noise)} of the pairs.`,
      total.incomparable && ` ${count(total.incomparable)} more could not be compared: had they all changed, the high end would be ${percent(total.found.worst_of_all)}.`,
      unsampled(total),
      total.unaudited && ` ${count(total.unaudited)} cut replies are of tasks with no audit, and are taken to be like the rest.`,
    ),
  ];
}

function notices({ controls, guards, replicas, state }) {
  const down = replicas.filter((each) => !each.up).length;
  return [
    controls.some((each) => each.scope === "all" && each.now === "off") && "Steering is off for everything, by a control.",
    ...guards
      .filter((each) => each.off || each.max_loss)
      .map((each) => `The guard has ${each.off ? "stopped" : "tightened the"} steering for ${each.model}, ${kindName(each.kind).toLowerCase()}.`),
    down && `${down} of ${several(replicas.length, "replica")} can’t be reached.`,
    state.fault && `The state can’t be written (${state.fault}), so these figures and the guards are behind. Requests are still served.`,
  ].map((text) => text && el("p.notice", text));
}

function guardTag(guard, auditing) {
  if (guard?.off) return el("span.tag.bad", "Stopped");
  if (guard?.max_loss) return el("span.tag.warn", `Tightened to ${percent(guard.max_loss)}`);
  if (!guard || !auditing) return "–";
  const progress = guard.audits ? `${percent(guard.evidence, 0)} of the way to a step` : "no evidence yet";
  return [el("span.tag", `Limit ${percent(guard.limit)}`), " ", el("span.faint", progress)];
}

function tasks({ tasks, guards, settings }) {
  const cells = (task) => [
    modelName(task.model),
    kindName(task.kind),
    count(task.answers),
    task.answers ? percent(task.cut / task.answers, 0) : "–",
    count(task.audits),
    ranged(task.found.net_saved),
    ranged(floored(task.found.beyond_of_all)),
    guardTag(guards.find((each) => each.model === task.model && each.kind === task.kind), settings.audit),
  ];
  const sorted = [...tasks].sort((a, b) => a.model.localeCompare(b.model) || b.answers - a.answers);
  const heads = ["Model", "Task", "Replies", "Cut", "Audits", "Tokens saved", "Answers changed", "Guard"];
  return tasks.length && table("By model and task", heads, sorted.map(cells));
}

function reasons({ reasons, total, models }) {
  const item = (reason) => el(
    "li",
    row(el("span", el("code", reason.name), " ", reason.meaning), el("span", count(reason.count), " ", el("span.faint", percent(reason.count / total.answers, 0)))),
    meter(reason.count / total.answers),
    el("p.faint", prose(reason.advice)),
    models.length > 1 && el("p.faint", Object.entries(reason.models).map(([model, n]) => `${modelName(model)}: ${count(n)}`).join(" · ")),
  );
  return [
    reasons.length ? el("ul", reasons.map(item)) : empty(total.answers ? "Every reply was steered." : "A request that isn’t steered will be listed here, with what to do about it."),
    (total.error || total.left) && el("p.faint", `Not counted: ${count(total.error ?? 0)} that failed, and ${count(total.left ?? 0)} whose client left.`),
  ];
}

function replicas({ replicas }) {
  const lane = (each) => [
    each.room ? `Room for ${count(each.room)} at once` : "Its room is not known yet",
    each.full && ", and full, so requests wait",
    each.wait && `, with about ${each.wait.toFixed(1)} s of its own queue`,
    ".",
  ];
  const item = (replica) => el(
    "li",
    row(el("strong", replica.name), el(replica.up ? "span.tag.good" : "span.tag.bad", replica.up ? "Up" : "Down")),
    el("p.faint", replica.up ? [replica.engine ?? "An unknown engine", " · ", replica.models.join(", ") || "no models listed"] : "It fails its health checks. See that it runs, at this address."),
    replica.up && replica.lanes.map((each) => el("p.faint", each.name && `${each.name}: `, lane(each))),
  );
  return replicas.length ? el("ul", replicas.map(item)) : empty("No upstream is known just now.");
}

function audits({ total, dropped, settings }) {
  if (!total.audits && !total.dropped) return empty(settings.audit ? "None has finished in this period." : `None is made. ${AUDIT} The guard then holds the max-loss, too.`);
  const line = (name, value, ...more) => el("li", row(el("span", name), el("span", value)), more);
  const ranOut = total.compared - total.same - total.changed;
  return el(
    "ul",
    line("The same answer", count(total.same)),
    line("Another answer", count(total.changed)),
    ranOut && line("The unsteered reply ran out of tokens", count(ranOut)),
    line("Not comparable", count(total.incomparable), total.incomparable && !settings.judge && el("p.faint", prose("Free text and code need a `--judge`."))),
    line(
      "Dropped",
      count(total.dropped),
      dropped.map((each) => el("p.faint", el("code", each.name), ` ${count(each.count)}. ${each.meaning}`)),
      total.dropped > total.audits / 10 && el("p.faint", "So many drops may bias the sample, as towards quiet hours."),
    ),
    line("Tokens spent", count(total.audit_tokens)),
  );
}

function subjectName({ scope, name, kind }) {
  return { all: "Everything", model: name, client: name ? `Client ${name}` : "A client", guard: `Guard of ${name}, ${kindName(kind).toLowerCase()}` }[scope];
}

function action(words, what, route, body) {
  const button = filled(el("button", words), { type: "button", "aria-label": `${words}: ${what}` }, []);
  button.addEventListener("click", () => act(route, body));
  return button;
}

function controls({ controls, guards, operator, settings }) {
  const stepped = guards
    .filter((each) => each.off || each.max_loss)
    .map(({ model, kind, off, max_loss }) => ({ scope: "guard", name: model, kind, now: off ? "off" : `max_loss ${max_loss}` }));
  const item = (each) => {
    const which = { all: {}, model: { model: each.name }, client: { client: each.name }, guard: { model: each.name, kind: each.kind } };
    return el("li", row(
      el("span", el("strong", subjectName(each)), " ", el(each.now === "off" ? "span.tag.bad" : "span.tag.warn", each.now)),
      operator && action(each.scope === "guard" ? "Reset" : "Clear", subjectName(each), "controls", { ...which[each.scope], clear: true }),
    ));
  };
  const how = settings.admin_key ? "Sign in with the operator’s key to change this here" : "To change this here, start the proxy with `SUREFOOT_ADMIN_KEY`";
  return [
    controls.length + stepped.length ? el("ul", [...controls, ...stepped].map(item)) : el("p", "Steering is as it was set at the start."),
    !operator && el("p.faint", prose(`${how}${settings.lasting ? ", or run `surefoot controls` on its machine" : ""}.`)),
  ];
}

function changes({ history, operator }) {
  const by = { guard: "by the guard", route: "by the operator", command: "from the command line" };
  const item = (each) => el("li", row(
    el(
      "div",
      el("p", `${subjectName(each)}: ${each.was} → `, el("strong", each.now)),
      el("p.faint", `Change ${each.change}, ${moment(each.time)}, ${by[each.by] ?? each.by}. ${each.why}`),
    ),
    operator && action("Undo", `change ${each.change}`, "undo", { change: each.change }),
  ));
  const [latest, earlier] = [history.slice(0, 5), history.slice(5)];
  return latest.length && [
    el("h3", "History"),
    el("ul", latest.map(item)),
    earlier.length && el("details", el("summary.faint", `${count(earlier.length)} earlier`), el("ul", earlier.map(item))),
  ];
}

const passage = (name, ...text) => el("div", el("h3", name), scrolling(el("div.text", text), name));

function entry(each, tag, ...body) {
  const about = [each.model, kindName(each.kind), moment(each.time), `request ${each.id}`, each.client && `client ${each.client}`];
  const summary = el("summary", tag, " ", each.question.slice(0, 200) || "(no question)");
  return el("li", el("details", summary, el("p.faint", about.filter(Boolean).join(" · ")), passage("Question", each.question), body));
}

function texts({ changes, thoughts }) {
  const tags = { text: "span", after: "mark", injected: "ins" };
  const thought = (each) => passage("Thought", each.thought.map(([what, text]) => el(tags[what], text)));
  const verdict = ({ excess }) => (excess === null ? ["warn", "Not checked"] : excess > 0 ? ["bad", "Beyond noise"] : ["plain", "Like noise"]);
  const change = (each) => entry(
    each,
    el(`span.tag.${verdict(each)[0]}`, verdict(each)[1]),
    el("div.pair", passage("Steered answer", each.answer), passage("Unsteered answer", each.unsteered[0])),
    el("p.faint", `Compared: ${each.how}.`),
    el("div.pair", thought(each), passage("How it went on unsteered", each.skipped)),
    el("div.pair", each.unsteered.slice(1).map((text, index) => passage(`Unsteered again (${index + 1})`, text))),
  );
  const recent = (each) => entry(each, each.cut ? el("span.tag.good", "Cut") : el("span.tag", each.reason), thought(each), passage("Answer", each.answer));
  return [
    el("p.faint", "A cut follows the ", el("mark", "marked sentence"), ", and then come ", el("ins", "surefoot’s own words"), "."),
    el("h3", "Changed answers"),
    changes.length ? el("ul", changes.map(change)) : empty("No audit has found one in the time that text is kept."),
    el("h3", "Recent thoughts"),
    thoughts.length ? el("ul", thoughts.map(recent)) : empty("The next thought will be shown here."),
  ];
}

async function loadTexts() {
  const mine = key;
  const found = await call("texts").then(texts, (error) => el("p.notice", error.message));
  if (mine === key) show("texts", found);
}

function draw(now) {
  const { settings, operator } = now;
  for (const [id, section] of Object.entries({ notices, saved, changed, tasks, reasons, replicas, audits, controls, history: changes })) show(id, section(now));
  show("trends", now.total.answers ? trendCharts(now.trend) : empty("Each model and kind of task will have its figures here."));
  const each = (name, worded) => [...new Set(now.tasks.map((task) => task[name]))].sort().map((value) => [`=${value}`, worded(value)]);
  offer("model", [["", "All models"], ...each("model", modelName)]);
  offer("kind", [["", "All tasks"], ...each("kind", kindName)]);
  offer("subject", [
    ["{}", "Everything"],
    ...now.models.map((model) => [JSON.stringify({ model }), model]),
    ...now.clients.map(({ id, replies }) => [JSON.stringify({ client: id }), `Client ${id} (${several(replies, "reply", "replies")})`]),
  ]);
  const share = (name) => `${+(100 * settings[name]).toFixed(2)}%`;
  $("mode").textContent = [settings.shadow ? "In shadow" : "", settings.audit ? `Auditing ${share("audit")} of cut replies` : "", settings.control ? `${share("control")} left as a control group` : ""].filter(Boolean).join(" · ");
  $("footer").textContent = `surefoot ${now.version}. ${settings.lasting ? "These figures outlast a restart." : "Nothing here outlasts a restart: see --state."} ${settings.keep_text ? `Text is kept for ${several(settings.keep_text, "day")}.` : "No text is kept."}`;
  $("filters").hidden = !now.total.answers;
  $("control-form").hidden = !operator;
  $("sign").hidden = !key && !settings.admin_key;
  $("sign").textContent = operator || (key && !settings.admin_key) ? "Sign out" : "Operator";
  const reads = operator && settings.keep_text > 0;
  if (!reads) show("texts", empty(settings.keep_text ? "Text is shown only to the operator. Sign in with `SUREFOOT_ADMIN_KEY`." : "No text is kept. To read thoughts and changed answers here, set `SUREFOOT_ADMIN_KEY` and start the proxy with `--keep-text 7`."));
  else if ($("again").hidden) loadTexts();
  $("again").hidden = !reads;
}

function askForKey(why) {
  $("key-why").textContent = why;
  if ($("key-form").hidden) {
    $("key-form").hidden = false;
    $("key").focus();
  }
}

async function refresh() {
  const mine = ++asked;
  const query = new URLSearchParams({ period: document.querySelector("[name=period]:checked").value });
  for (const name of ["model", "kind"]) if ($(name).value) query.set(name, $(name).value.slice(1));
  try {
    const now = await call(`overview?${query}`);
    if (mine !== asked) return null;
    draw(now);
    show("lost");
    $("all").hidden = $("period").hidden = false;
    return now;
  } catch (error) {
    if (mine !== asked) return null;
    if (error.status === 401) {
      $("all").hidden = $("period").hidden = true;
      askForKey(key ? "That key is not this proxy’s." : "Give the proxy’s key to see its figures, or the operator’s for controls and text too.");
    } else {
      show("lost", el("p.notice", error.status ? error.message : "The proxy does not answer.", !$("all").hidden && " The figures below are from before."));
    }
    return null;
  }
}

async function act(route, body) {
  let [words, tone] = ["", "good"];
  try {
    const { change } = await call(route, body);
    words = change ? `${subjectName(change)} is now ${change.now}.` : "It was so already.";
  } catch (error) {
    [words, tone] = [error.status ? error.message : "The proxy did not answer. See the history for whether it was done.", "bad"];
  }
  Object.assign($("outcome"), { textContent: words, className: tone }).focus();
  await refresh();
}

$("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const given = $("key").value.trim();
  if (!/^[ -~]+$/.test(given)) return askForKey("A key is one line of ASCII.");
  const [before, seeing] = [key, !$("all").hidden];
  [key, $("key").value] = [given, ""];
  const now = await refresh();
  if (seeing && !now?.operator) {
    key = before;
    await refresh();
    askForKey("That is not the operator’s key.");
  } else if (now) {
    $("key-form").hidden = true;
    $("sign").focus();
  }
});
$("sign").addEventListener("click", () => {
  if ($("sign").textContent === "Sign out") location.reload();
  else if ($("key-form").hidden) askForKey("Give the operator’s key, SUREFOOT_ADMIN_KEY, for controls and text.");
  else $("key-form").hidden = true;
});
$("preset").addEventListener("change", () => ($("loss").parentNode.hidden = $("loss").disabled = $("preset").value !== "default"));
$("control-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const loss = $("loss").disabled ? {} : { max_loss: $("loss").valueAsNumber };
  act("controls", { ...JSON.parse($("subject").value), preset: $("preset").value, ...loss, note: $("note").value });
  $("note").value = "";
});
$("again").addEventListener("click", loadTexts);
for (const id of ["period", "model", "kind"]) $(id).addEventListener("change", refresh);
setInterval(() => document.hidden || !$("key-form").hidden || refresh(), REFRESH);
refresh();
