"""Step the parrot through SGLang's own plugin loader, requests, batches and draft trees, and print what it wrote.

    python sglang_steps.py SGLANG_PACKAGE_FOLDER QUESTION

SGLang's scheduler needs a GPU to start. So its constructor and the loop are played here, and packages that are missing
are mocked. It needs a Python with most of SGLang's others, such as vLLM's with meteorjson and xxhash.
"""

import asyncio
import json
import os
import sys
import tomllib
from array import array
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
TOKENIZER = AutoTokenizer.from_pretrained(HERE / "parrot")
MODEL = AutoModelForCausalLM.from_pretrained(HERE / "parrot", dtype="float32")


class Missing:
    """The last of the finders."""

    NAMES = (
        "torchvision",
        "torchaudio",
        "IPython",
        "sgl_kernel",
        "gguf",
        "flashinfer",
        "decord",
        "soundfile",
        "timm",
        "datasets",
        "pynvml",
        "easydict",
    )

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in self.NAMES else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def start():
    import sglang.srt.plugins
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    def begin(self):
        self.tokenizer, self.dllm_config = TOKENIZER, None
        self.spec_algorithm = SpeculativeAlgorithm.NGRAM

    async def hand_over(self, obj, request=None):
        yield obj.sampling_params

    Scheduler.__init__, TokenizerManager.generate_request = begin, hand_over
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text("utf-8"))["project"]

    def installed(group):
        return [EntryPoint(*each, group) for each in project["entry-points"].get(group, {}).items()]

    os.environ["SGLANG_PLUGINS"] = "surefoot"
    with patch.object(sglang.srt.plugins, "entry_points", installed):
        sglang.srt.plugins.load_plugins()
    return Scheduler(), object.__new__(TokenizerManager)


async def admit(scheduler, manager, question, body, processor=None):
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams
    from starlette.requests import Request

    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode()}

    asked = GenerateReqInput(text=question, sampling_params={"max_new_tokens": 300, **body.get("sampling_params", {})})
    fields = await anext(
        manager.generate_request(asked, Request({"type": "http", "method": "POST", "headers": []}, receive))
    )
    params = SamplingParams(**fields)
    params.normalize(TOKENIZER)
    params.verify(len(TOKENIZER))
    chat = TOKENIZER.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    prompt = array("q", chat["input_ids"])
    return scheduler._create_generation_req(None, "id", question, prompt, params, custom_logit_processor=processor)


def run(requests, width, script):
    """The newest token of each is held back for a step, as under overlap. Drafts are read from `script`."""
    from sglang.srt.sampling.custom_logit_processor import apply_custom_logit_processor
    from sglang.srt.sampling.host_verify_tree import HostVerifyTree
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
    from sglang.srt.sampling.sampling_params_pool import SamplingRows

    written = {each: [] for each in requests}
    while running := [each for each in requests if TOKENIZER.eos_token_id not in written[each]]:
        assert max(map(len, written.values())) < 300
        step = SamplingBatchInfo(vocab_size=len(TOKENIZER), device="cpu")
        step.set_launch_state(running, SamplingRows.empty("cpu"), num_prefill_rows=0)
        drafts = [(script[len(written[each]) :] + [0] * width)[: width - 1] for each in running]
        fed = (
            torch.tensor([[*each.origin_input_ids, *written[each], *own]])
            for each, own in zip(running, drafts, strict=True)
        )
        logits = torch.cat([MODEL(ids, logits_to_keep=width).logits[0] for ids in fed])
        tree = HostVerifyTree.from_block(torch.tensor([[0, *own] for own in drafts]))
        unknown = tree.uncommitted_output_ids([written[each][len(each.output_ids) :] for each in running])
        apply_custom_logit_processor(logits, step, rows_per_request=width, uncommitted_output_ids=unknown)
        for each, own, chosen in zip(running, drafts, logits.argmax(1).view(-1, width).tolist(), strict=True):
            each.output_ids = array("q", written[each])
            written[each] += chosen[: 1 + len(os.path.commonprefix([own, chosen]))]
    return [written[each] for each in requests]


async def main(source, question):
    sys.path.append(str(Path(source).parent))
    sys.meta_path.append(Missing())
    sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = MagicMock()  # which calls torchvision on import
    from prometheus_client import REGISTRY
    from sglang.srt.runtime_context import get_context, get_parallel
    from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

    with (
        get_context().override_server_args(served_model_name="parrot"),
        get_parallel().override(attn_tp_rank=0, attn_cp_rank=0),
        torch.no_grad(),
    ):
        server = (*start(), question)
        paper = {"sampling_params": {"custom_params": {"surefoot": "paper"}}}
        (plain,) = run([await admit(*server, {"surefoot": False})], 1, [])
        replies = [plain, *run([await admit(*server, {})], 1, [])]
        replies += run([await admit(*server, body) for body in (paper, {"reasoning_effort": "high"}, {})], 8, plain)
        with get_context().override_server_args(enable_custom_logit_processor=True):
            own = {"sampling_params": {"custom_params": {"token_ids": [0]}}}
            theirs = await admit(*server, own, DisallowedTokensLogitsProcessor.to_str())
            replies += run([theirs, await admit(*server, {})], 8, plain)
    labels = {"model": "parrot", "preset": "default", "action": "end", "outcome": "applied"}
    endings = REGISTRY.get_sample_value("surefoot_plugin_decisions_total", labels)
    print(json.dumps({"replies": TOKENIZER.batch_decode(replies), "endings": endings}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
