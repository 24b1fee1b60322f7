"""How each family of models marks its thinking. No other module knows a marker, so a new family is a new row."""

import re
from dataclasses import dataclass

PROMPT_TAIL = 400
"""Characters at the end of a prompt that tell how it leaves the thinking."""


@dataclass(frozen=True, slots=True)
class Channels:
    """For output that is a series of messages, each with a header that says what it is."""

    starts: tuple[str, ...]
    body: str
    """What ends a header."""
    thinking: re.Pattern[str]
    call: str
    """In a header, this makes a message a tool call, even on the channel of the thinking."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Format:
    name: str
    opener: str
    gap: str = ""
    """The whitespace that usually follows the opener."""
    closers: tuple[str, ...]
    ending: str
    """What the model itself writes to leave the thinking and begin the answer."""
    tool_marks: tuple[str, ...] = ()
    """What begins a tool call, which ends a thought too, and what closes the call, if anything does."""
    off: str
    """How a prompt ends whose template has turned thinking off."""
    switches: tuple[str, ...] = ()
    """The template's variables that turn thinking on and off."""
    off_by_default: bool = False
    special: bool = True
    """Whether its markers are special tokens, which a completion leaves out unless it is asked not to."""
    wrapper: tuple[str, ...] = ()
    """What the answer is put between."""
    channels: Channels | None = None
    turn: str = ""
    """What begins a turn in this family's prompts, before the role, and in no other's."""
    tokens: tuple[str, ...] = ()
    """Special tokens that are only a part of a marker."""

    @property
    def starts(self) -> tuple[str, ...]:
        """What output in this format begins with."""
        return self.channels.starts if self.channels else (self.opener,)

    @property
    def ends(self) -> tuple[str, ...]:
        """All that can end a thought."""
        return self.closers + self.tool_marks[:1]

    def ending_for(self, tools: bool) -> str:
        """With tools it stops short of whatever would commit the model to a message, and so rule out a call."""
        if tools and self.channels:
            return self.closers[0] + self.turn + "assistant"
        return self.closers[0] if tools and self.wrapper else self.ending

    def in_call(self, before: bool, text: str) -> bool:
        """Whether a thought is quoting a tool call after `text`, given whether it was before."""
        at, mark = max(((text.rfind(mark), mark) for mark in self.tool_marks), default=(-1, ""))
        return before if at < 0 else mark == self.tool_marks[0]


CALL_SYNTAX = {
    "quote": '<|"|>',  # Gemma's, around a string
    "arguments": "[ARGS]",  # Mistral's, after the name
    "action": "<|START_ACTION|>",  # Command's, before a list of calls
    "begin": "<｜tool▁call▁begin｜>",  # DeepSeek's
    "separator": "<｜tool▁sep｜>",
}
"""The marks of tool calls that are no format's `tool_marks`."""

TAGS = Format(  # SmolLM3, Qwen3, QwQ, DeepSeek-R1 and its distills
    name="think tags",
    opener="<think>",
    gap="\n",
    closers=("</think>",),
    ending="\n</think>\n\n",
    tool_marks=("<tool_call>", "</tool_call>"),
    off="</think>",
    switches=("enable_thinking", "thinking"),
    special=False,
)
HARMONY = Format(  # gpt-oss
    name="harmony channels",
    opener="<|channel|>analysis<|message|>",
    closers=("<|end|>", "<|return|>", "<|call|>"),
    ending="<|end|><|start|>assistant<|channel|>final<|message|>",
    off="<|channel|>final<|message|>",
    channels=Channels(
        starts=("<|channel|>", "<|start|>"),
        body="<|message|>",
        thinking=re.compile(r"(?:<\|start\|>assistant)?\s*<\|channel\|>\s*analysis\s*<\|message\|>"),
        call="to=",
    ),
    turn="<|start|>",
    tokens=("<|channel|>", "<|start|>", "<|message|>", "<|constrain|>"),
)
GEMMA = Format(  # Gemma 4
    name="a thought channel",
    opener="<|channel>thought",
    gap="\n",
    closers=("<channel|>",),
    ending="<channel|>",
    tool_marks=("<|tool_call>", "<tool_call|>"),
    off="<channel|>",
    switches=("enable_thinking",),
    off_by_default=True,
    turn="<|turn>",
    tokens=("<|channel>",),
)
MISTRAL = Format(  # Magistral, Ministral 3
    name="THINK brackets",
    opener="[THINK]",
    closers=("[/THINK]",),
    ending="[/THINK]",
    tool_marks=("[TOOL_CALLS]",),
    off="[/THINK]",
)
COMMAND = Format(  # Cohere's Command
    name="THINKING tokens",
    opener="<|START_THINKING|>",
    closers=("<|END_THINKING|>",),
    ending="<|END_THINKING|><|START_TEXT|>",
    off="<|END_THINKING|>",
    wrapper=("<|START_TEXT|>", "<|END_TEXT|>"),
)
FORMATS = (TAGS, HARMONY, GEMMA, MISTRAL, COMMAND)
"""The first is taken for a thought that shows no marker."""

THINKING_MARKERS = tuple(marker for each in FORMATS for marker in (each.opener, *each.closers))
SPECIAL_TOKENS = (
    *THINKING_MARKERS,
    *(token for each in FORMATS for token in (*each.tool_marks, *each.wrapper, *each.tokens)),
    *CALL_SYNTAX.values(),
)
"""What an engine must not strip from a completion."""
SWITCHES = tuple(dict.fromkeys(name for each in FORMATS for name in each.switches))


def left_open(prompt: str) -> Format | None:
    """The format of the thought that a rendered prompt ends in, if the template has opened one."""
    tail = prompt[-PROMPT_TAIL:].rstrip()
    return next((each for each in FORMATS if tail.endswith(each.opener)), None)


def left_closed(prompt: str) -> bool:
    """Whether a rendered prompt ends after a thought, which is how templates turn thinking off."""
    tail = prompt[-PROMPT_TAIL:].rstrip()
    return any(tail.endswith((each.off, each.ending.strip())) for each in FORMATS)


def format_of_prompt(prompt: str) -> Format:
    """The one that a model is likely to answer a rendered prompt in. A system prompt may spell it out."""
    tail = prompt[-PROMPT_TAIL:]
    by_turn = (each for each in FORMATS if each.turn and each.turn in tail)
    return left_open(prompt) or next(by_turn, None) or next((f for f in FORMATS if f.opener in prompt), FORMATS[0])


def opened_by(output: str) -> Format | None:
    """The format whose marker some output begins with."""
    return next((each for each in FORMATS if output.lstrip().startswith(each.starts)), None)


def closed_by(output: str) -> Format | None:
    """The format whose closing marker comes first in some output. A message's end counts if another follows."""
    markers = ((each.closers[0] + (each.turn if each.channels else ""), each) for each in FORMATS)
    found = [(at, each) for marker, each in markers if (at := output.find(marker)) >= 0]
    return min(found, key=lambda pair: pair[0])[1] if found else None


def is_marker(text: str) -> bool:
    """Whether a stop string holds a marker of the thinking, or a part of one that is more than a word or a bracket."""
    markers = (*THINKING_MARKERS, *(each.ending.strip() for each in FORMATS))
    signed = "<" in text or (len(text.strip()) > 1 and not set("[]>").isdisjoint(text))
    return any(marker in text or (signed and text.strip() in marker) for marker in markers)
