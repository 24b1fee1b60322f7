"""The logits processors' logic, with a toy tokenizer and no engine."""

import logging
import random
from types import SimpleNamespace as Space

import numpy as np
import pytest
from parts import RECHECK, RESTATED, SOLUTION, tokens
from upstream import AFTER_SIGNAL, ANSWER, CLOSING, script

from surefoot.plugins.token_driver import PATIENCE, TokenDriver
from surefoot.plugins.vllm_runners import Rows, Slots
from surefoot.plugins.vocabulary import Vocabulary
from surefoot.presets import SIGNAL, Steering
from surefoot.settle.ending import CLOSINGS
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


@pytest.mark.parametrize("seed", range(5))
def test_state_follows_its_request_through_runner_v2(seed):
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
        lengths = np.array([running[slot].read for slot in order], int)
        newest = np.array(
            [states.all_token_ids.gpu[slot, length - 1] for slot, length in zip(order, lengths, strict=True)]
        )
        forced = slots.forced(
            Space(idx_mapping_np=np.array(order, int), seq_lens_upper_bound_np=lengths, input_ids=newest)
        )
        for row, slot in enumerate(order):
            request = running[slot]
            if request.read == len(request.prompt + request.output) and advance(request, forced.get(row)):
                del running[slot]
    assert [TOY.decode(request.output) for request in everyone] == [OUTPUTS[r.params.preset] for r in everyone]


def test_the_plugin_is_loaded_only_by_name_and_says_what_it_needs():
    from importlib import import_module, metadata

    assert {point.group for point in metadata.distribution("surefoot").entry_points} == {"console_scripts"}
    with pytest.raises(ImportError, match=r"vLLM 0\.32"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(import_module("sys").modules, "vllm", Space())
        import_module("surefoot.plugins.vllm")
