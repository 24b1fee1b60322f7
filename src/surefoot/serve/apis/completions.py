"""OpenAI's completions, whose text keeps its markers."""

from surefoot.control.request import Request
from surefoot.engines.base import Body
from surefoot.run.capabilities import Unsteerable
from surefoot.serve.apis.base import ClientRequest
from surefoot.serve.apis.chat import Chat


class Completions(Chat):
    paths = ("/v1/completions",)
    route = "completion"
    _object = "text_completion"

    @classmethod
    def check(cls, body: Body) -> None:
        """A prompt comes in many forms, which are the upstream's to judge."""

    @classmethod
    def read(cls, path: str, query: str, body: Body) -> ClientRequest:
        request = super().read(path, query, body)
        if request.upstream.constrained:
            raise Unsteerable("schema")
        return request

    @classmethod
    def _screen(cls, body: Body) -> Request:
        prompt = body.get("prompt")
        if not isinstance(prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt, str):
            raise Unsteerable("setting")
        if body.get("max_tokens", 0) is None:  # 16 on one release, and no limit on another
            raise Unsteerable("setting")
        return Request.of_body(body | {"messages": None})

    def _part(self, delta: Body) -> Body:
        return {"text": delta.get("content", "")}

    def _body(self, index: int) -> Body:
        return {"text": self._drafts[index].texts["content"].decode(), "logprobs": None}
