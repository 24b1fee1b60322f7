"""Ollama's own chat."""

from datetime import UTC, datetime

from surefoot.engines.base import Body
from surefoot.serve.apis.base import Api, Ending, encode
from surefoot.serve.apis.screening import take_stops, typed
from surefoot.serve.errors import ProxyError


class OllamaChat(Api):
    paths = ("/api/chat",)
    route = "ollama"
    frame = b"%b\n"
    streams_unasked = True

    @classmethod
    def check(cls, body: Body) -> None:
        if "messages" in body:  # with none, it loads the model
            super().check(body)

    @classmethod
    def _take_limits(cls, body: Body) -> tuple[tuple[str, ...], dict[str, int], Body]:
        stops, options = take_stops(typed(body.get("options"), dict, {}))
        limits = {} if options.get("num_predict") is None else {"num_predict": typed(options["num_predict"], int, -1)}
        return stops, limits, body | {"options": options} if stops else body

    @staticmethod
    def error(error: ProxyError) -> Body:
        said = error.upstream and error.upstream.said
        return {"error": said if isinstance(said, str) else str(error)}

    def _chunk(self, index: int, delta: Body) -> Body:
        message = self._engine.blank_delta | delta
        return {
            "model": self._envelope.get("model"),
            "created_at": datetime.now(UTC),
            "message": message,
            "done": False,
        }

    def end(self, endings: list[Ending], report: Body) -> None:
        self._pending.append(self.frame % encode(self.whole(endings, report)))

    def whole(self, endings: list[Ending], report: Body) -> Body:
        (ending,) = endings
        figures = ending.last
        if not ending.whole:
            figures = {
                "total_duration": int(ending.took * 1e9),
                "load_duration": 0,
                "prompt_eval_count": ending.prompt,
                "prompt_eval_duration": int(ending.waited * 1e9),
                "eval_count": ending.generated,
                "eval_duration": int((ending.took - ending.waited) * 1e9),
            }
        closing = {"done": True, "done_reason": ending.finish, "surefoot": report}
        return figures | self._chunk(0, self._message(0)) | closing
