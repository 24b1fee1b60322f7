"""The logits processors' logic, with a toy tokenizer and no engine."""

import io
import logging
import pickle
import random
import tomllib
from pathlib import Path
from types import SimpleNamespace as Space

import numpy as np
import pytest
from parts import RECHECK, RESTATED, SOLUTION, tokens
from upstream import AFTER_SIGNAL, ANSWER, CLOSING, script

from surefoot.plugins.token_driver import PATIENCE, TokenDriver
from surefoot.plugins.vllm_runners import Rows, Slots
from surefoot.plugins.vocabulary import Vocabulary
from surefoot.presets import SIGNAL, Steering
from surefoot.settle.ending import CLOSINGS, NO_PROGRESS
from surefoot.settle.fit import Fit
from surefoot.text.formats import HARMONY

TEXTS = script()
OUTPUTS = {
    "off": TEXTS[""],
    "default": f"<think>\n{SOLUTION}{RECHECK} {CLOSING}\n</think>\n\n{ANSWER}",
    "paper": f"<think>\n{SOLUTION}{RECHECK} {SIGNAL}{AFTER_SIGNAL}\n</think>\n\n{ANSWER}",
}


class Toy:
    """Characters outside ASCII are spread over a token for each byte."""

    def __init__(self):
        self.pieces = []

    def encode(self, text, add_special_tokens=False):
        pieces = [piece for token in tokens(text) for piece in _bytes(token)]
        self.pieces += [piece for piece in dict.fromkeys(pieces) if piece not in self.pieces]
        return [self.pieces.index(piece) for piece in pieces]

    def decode(self, ids, skip_special_tokens=False):
        assert min(ids, default=0) >= 0, "a placeholder was decoded"
        return b"".join(self.pieces[number] for number in ids).decode(errors="replace")

    def model(self, output, texts=TEXTS):
        """The next token, or None at the end."""
        written = self.decode(output)
        at, marker = max(((written.rfind(m) + len(m), m) for m in texts if m and m in written), default=(0, ""))
        whole = self.encode(written[:at] + texts[marker])
        return whole[len(output)] if len(output) < len(whole) else None


def _bytes(token):
    return [token.encode()] if token.isascii() else [bytes([byte]) for byte in token.encode()]


TOY = Toy()
VOCABULARY = Vocabulary(TOY)
PROMPT = TOY.encode("<|user|>How many?<|assistant|>")
CUT = len(TOY.encode(f"<think>\n{SOLUTION}{RECHECK}"))


def pilot(preset="default", prompt=PROMPT, **options):
    return None if preset == "off" else TokenDriver(Steering.of(preset), VOCABULARY, prompt, **options)


def generate(choose, texts=TEXTS):
    output = []
    while (token := forced if (forced := choose(output)) is not None else TOY.model(output, texts)) is not None:
        output.append(token)
    return TOY.decode(output)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_the_sentence_is_forced_once_however_often_a_token_is_thrown_away(preset):
    steady = pilot(preset)
    assert generate(lambda output: [steady.next(output) for _ in range(3)][-1]) == OUTPUTS[preset]
    assert steady.done and len(steady.applied) == 1


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_request_may_be_preempted_at_any_token(preset):
    assert generate(lambda output: pilot(preset).next(output)) == OUTPUTS[preset]


def test_channels_an_opened_thought_and_characters_that_span_tokens():
    texts = script("27", HARMONY.opener, HARMONY.ending)
    assert generate(pilot().next, texts) == f"{HARMONY.opener}{SOLUTION}{RECHECK} {CLOSING}{HARMONY.ending}27"
    texts = script(opener="", thought=f"∛ {SOLUTION}{RECHECK}")
    assert generate(pilot(prompt=TOY.encode("How many?<think>\n")).next, texts) == "∛ " + OUTPUTS["default"][8:]


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": TOY.encode("<|user|>How many? Write a poem about it.<|assistant|>")},
        {"prompt": TOY.encode("<|system|>Reasoning: high") + PROMPT},
        {"prompt": TOY.encode("How many?<think>\n\n</think>\n\n")},
        {"schema": {}},
        {"limit": CUT + 5},
        {"stops": ["final answer"]},
    ],
)
def test_what_holds_an_injection_back(options):
    assert generate(pilot(**options).next) == OUTPUTS["off"]


@pytest.mark.parametrize(
    "options", [{"tools": True}, {"prompt": TOY.encode("<|system|><tools>record</tools>") + PROMPT}]
)
def test_with_tools_an_ending_does_not_choose_the_channel(options):
    call = "<|channel|>commentary to=functions.record<|message|>{}"
    thought, steady, output = TOY.encode(f"{HARMONY.opener}{SOLUTION}{RECHECK} {RESTATED}"), pilot(**options), []
    while (forced := steady.next(output)) is not None or not steady.done:
        output.append(thought[len(output)] if forced is None else forced)
    assert TOY.decode(output).endswith(f" {CLOSINGS['call']}<|end|><|start|>assistant")
    assert steady.next(output + TOY.encode(call)) is None


def test_nothing_is_written_into_a_call_that_the_thought_quotes():
    texts = script(thought=f'I could send <tool_call>{{"note": "{SOLUTION}{RECHECK} {RESTATED}"}}')
    assert generate(pilot(tools=True).next, texts) == texts[""]


def test_a_constrained_reply_is_not_ended_however_long_it_thinks():
    texts = script(thought=f"{SOLUTION}{RECHECK} " * 6)
    assert generate(pilot(schema={}).next, texts) == texts[""] != generate(pilot().next, texts)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_json_in_the_place_of_an_opened_thought_is_left_whole(preset):
    texts = script(opener='{"steps": "')
    assert generate(pilot(preset, prompt=TOY.encode("How many?<think>\n")).next, texts) == texts[""]


def test_a_thought_before_json_is_ended_though_the_grammar_refuses_the_blank_line():
    steady, output = pilot(schema={"type": "integer"}), []
    while not TOY.decode(output).endswith("</think>"):
        output.append(TOY.model(output) if (forced := steady.next(output)) is None else forced)
    assert TOY.decode(output) == OUTPUTS["default"].partition("\n\n" + ANSWER)[0]
    assert steady.next(output + TOY.encode("19")) is None and steady.done and len(steady.applied) == 1


def test_high_effort_leaves_only_a_loop_to_end():
    assert generate(pilot(effort="high").next) == OUTPUTS["off"]
    loop, steady = TOY.encode("<think>\n" + "The lamp is green or else the door is shut. " * 50), pilot(effort="high")
    assert any(steady.next(loop[:length]) is not None for length in range(len(loop)))
    assert TOY.decode(steady._forcing).startswith(f" {NO_PROGRESS}")


def drafts_after(output, rng, most=5):
    """What the model would write, or what the plugin would, with a slip now and then."""
    whole = TOY.encode(OUTPUTS[rng.choice(list(OUTPUTS))])[len(output) : len(output) + rng.randint(0, most)]
    return [rng.choice(TOY.encode(f"Wait, no. 7\n\n{RECHECK}</think>")) if rng.random() < 0.2 else t for t in whole]


def verify(request, drafts, forced):
    """As a rejection sampler: a token for each row, up to the first that is not its draft."""
    for depth, draft in enumerate([*drafts, None]):
        if advance(request, forced(depth)):
            return True
        if request.output[-1] != draft:
            break
    return False


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_drafts_change_no_decision(preset):
    plain = pilot(preset)
    generate(plain.next)
    for seed in range(2):
        rng, steady, request, over = random.Random(seed), pilot(preset), Space(output=[]), False
        while not over:
            drafts = drafts_after(request.output, rng, 30)
            steady.next(request.output, drafts_after(request.output, rng))  # another branch of a tree
            rows = [steady.next(request.output, drafts[:depth]) for depth in range(len(drafts) + 1)]
            over = verify(request, drafts, rows.__getitem__)
        steady.next(request.output)
        assert (TOY.decode(request.output), steady.decisions) == (OUTPUTS[preset], plain.decisions)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_a_draft_leaves_no_trace(preset):
    steady, whole = pilot(preset), TOY.encode(OUTPUTS["off"])

    class State(pickle.Pickler):
        def persistent_id(self, value):
            return id(value) if isinstance(value, Fit) or any(value is each for each in steady._shared) else None

    def state():
        State(file := io.BytesIO()).dump((steady._controller, steady.decisions, steady._recent, steady._forcing))
        return file.getvalue()

    steady.next(whole[:30])
    before = state()
    assert steady.next(whole[:30], whole[30:CUT]) == TOY.encode(OUTPUTS[preset])[CUT]
    assert state() == before


def test_a_forced_token_that_is_not_taken_ends_the_injection():
    steady = pilot()
    assert generate(lambda output: (steady.next(output), None)[1]) == OUTPUTS["off"] and not steady.applied


def test_placeholders_are_waited_for(caplog):
    steady = pilot()
    assert (
        generate(lambda output: (steady.next([*output[:-1], -1][: len(output)]), steady.next(output))[1])
        == OUTPUTS["default"]
    )
    assert not caplog.records
    blind, late = pilot(), pilot()
    assert [blind.next([-1] * length) for length in range(2 * PATIENCE)] == [None] * 2 * PATIENCE
    assert generate(lambda output: late.next([*output[:-1], -1][: len(output)])) == OUTPUTS["off"]
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2


def test_a_failure_leaves_the_request_running(caplog):
    steady = pilot()
    assert steady.next([10**6]) is None and steady.done and "unsteered" in caplog.text


def requests(rng, count=8):
    return [
        Space(
            params=Space(preset=rng.choice(list(OUTPUTS))),
            output=[],
            prompt=TOY.encode("<pad>" * rng.randrange(9)) + PROMPT,
        )
        for _ in range(count)
    ]


def advance(request, forced):
    """Returns whether the request is over."""
    token = TOY.model(request.output) if forced is None else forced
    request.output += [] if token is None else [token]
    return token is None


@pytest.mark.parametrize("seed", range(5))
def test_state_follows_its_request_through_runner_v1(seed):
    rng, made = random.Random(seed), []
    rows = Rows(lambda params, prompt: made.append(params) or pilot(params.preset, prompt))
    everyone = requests(rng)
    waiting, batch, over = list(everyone), {}, set()
    while waiting or batch:
        change = Space(removed=[], added=[], moved=[])
        for row in [row for row in batch if row in over or rng.random() < 0.05]:
            waiting += [] if row in over else [batch[row]]
            change.removed.append(row)
            del batch[row]
        for row in [row for row in range(4) if row not in batch and rng.random() < 0.5][: len(waiting)]:
            batch[row] = request = waiting.pop(rng.randrange(len(waiting)))
            change.removed = [other for other in change.removed if other != row]  # a reused row is not announced
            change.added.append((row, request.params, request.prompt, request.output))
        if batch:
            source, target = rng.choice(list(batch)), rng.randrange(4)
            if source != target:
                change.moved.append((source, target, Space(name="SWAP" if target in batch else "UNIDIRECTIONAL")))
                moved = {target: batch.pop(source), source: batch.pop(target, None)}
                batch |= {row: request for row, request in moved.items() if request}
        rows.update(change)
        forced = rows.forced()
        over = {row for row, request in batch.items() if rng.random() < 0.9 and advance(request, forced.get(row))}
    assert [TOY.decode(request.output) for request in everyone] == [OUTPUTS[r.params.preset] for r in everyone]
    assert sum(params.preset != "off" for params in made) < 3 * len(everyone)  # a step sat out is not read again


@pytest.mark.parametrize(("seed", "most_drafts"), [(0, 0), (1, 0), (2, 2), (3, 5), (4, 5)])
def test_state_follows_its_request_through_runner_v2(seed, most_drafts):
    rng = random.Random(seed)
    states = Space(
        prompt_len=Space(np=[0] * 4), prefill_len=Space(np=[0] * 4), all_token_ids=Space(gpu=np.zeros((4, 999), int))
    )
    slots, everyone = Slots(lambda params, prompt: pilot(params.preset, prompt), states), requests(rng)
    waiting, running = list(everyone), {}
    while waiting or running:
        waiting += [running.pop(slot) for slot in list(running) if rng.random() < 0.03]
        for slot in [slot for slot in range(4) if slot not in running][: len(waiting)]:
            running[slot] = request = waiting.pop(0)
            states.prompt_len.np[slot], states.prefill_len.np[slot] = (
                len(request.prompt),
                len(request.prompt + request.output),
            )
            request.read = 0
            slots.add(slot, None if request.params.preset == "off" else request.params)
        order = rng.sample(list(running), rng.randint(0, len(running)))
        for slot in order:
            request = running[slot]
            known = request.prompt + request.output
            states.all_token_ids.gpu[slot, : len(known)] = known
            request.read = min(len(known), request.read + 50)  # the prompt is read in parts
        rows, first = [], {}
        for slot in order:
            request, first[slot] = running[slot], len(rows)
            request.sampled = request.read == len(request.prompt + request.output)
            decodes = request.read > states.prefill_len.np[slot]
            request.drafts = drafts_after(request.output, rng, most_drafts) if decodes else []
            fed = [states.all_token_ids.gpu[slot, request.read - 1], *request.drafts]
            rows += [(slot, token, request.read - 1 + depth) for depth, token in enumerate(fed)]
        owners, fed, places = np.array(rows, int).reshape(-1, 3).T
        step = Space(idx_mapping_np=np.array(order, int), expanded_idx_mapping=owners, input_ids=fed, pos=places)
        forced = slots.forced(step)
        for slot in order:
            own = {row - first[slot]: token for row, token in forced.items()}
            if (request := running[slot]).sampled and verify(request, request.drafts, own.get):
                del running[slot]
    assert [TOY.decode(request.output) for request in everyone] == [OUTPUTS[r.params.preset] for r in everyone]


def test_the_plugin_is_loaded_only_by_name_and_says_what_it_needs():
    from importlib import import_module

    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    assert list(project["entry-points"]) == ["sglang.srt.plugins"]
    with pytest.raises(ImportError, match=r"vLLM 0\.32"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(import_module("sys").modules, "vllm", Space())
        import_module("surefoot.plugins.vllm")
