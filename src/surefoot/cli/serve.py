"""surefoot serve"""

import os
from typing import Any

import click

from surefoot.cli.shared import options
from surefoot.cli.shared.options import setting
from surefoot.errors import SurefootError
from surefoot.jobs.judge import JudgeSettings
from surefoot.serve.settings import EXPLORED, Settings
from surefoot.serve.state.database import NONE


def _before_a_files_model(ctx: click.Context, _: click.Parameter, upstream: tuple[str, ...]) -> tuple[str, ...]:
    """A file's model is for the other commands too, and an unnamed file's would be refused as soon as it was read."""
    if upstream and ctx.default_map:
        ctx.default_map.pop("model", None)
    return upstream


def _choose_source(ctx: click.Context, given: dict[str, Any]) -> None:
    """Leave the upstreams or the model. The model wins only as a flag."""
    flags = {name for name in given if ctx.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE}
    if "model" in flags and flags & {"upstream", "upstream_file"}:
        raise SurefootError("--model starts an engine, and --upstream uses one that runs: leave out one of the two.")
    if "model" in flags:
        given["upstream"], given["upstream_file"] = (), None
    elif given["upstream"] or given["upstream_file"]:
        given["model"] = None
        if flags & {"window", "slots"}:
            raise SurefootError("--window and --slots are for --model: set an upstream's own where it is started.")


@click.command("serve")
@setting(
    "upstream",
    "A server such as vLLM, SGLang, llama.cpp or Ollama. Repeat it for more models and replicas.",
    multiple=True,
    metavar="URL",
    callback=_before_a_files_model,
)
@setting("upstream_file", "A file with an upstream on each line. It is read again when it changes.", metavar="FILE")
@setting("room", "The requests that each engine is given at once, if it is not to be found out. 0 holds none back.")
@setting("queue", "The requests that may wait in the proxy. More get a 429.", default=Settings.queue)
@setting("model", "A Hugging Face name or a GGUF file, to run on the embedded engine instead.", metavar="NAME")
@setting("window", "With --model, the tokens of prompt and reply that fit in a request.", default=Settings.window)
@setting("slots", "With --model, the requests that run at once. Each takes a window's memory.", default=Settings.slots)
@options.chat_template
@setting("host", "The address to listen on. Any but loopback needs a key.", default=Settings.host, metavar="ADDRESS")
@setting("port", "The port to listen on; 0 takes a free one.", default=Settings.port)
@setting("open", "Listen beyond loopback with no key, so that anyone there can use the upstreams.", is_flag=True)
@setting("allow_host", "A public name by which clients with no key reach the proxy.", multiple=True, metavar="NAME")
@setting("allow_origin", "A web page that may use the proxy, as https://HOST.", multiple=True, metavar="ORIGIN")
@setting("workers", "Processes that share the port.", default=Settings.workers)
@setting("shadow", "Change nothing, and estimate what steering would save.", is_flag=True)
@setting("control", "The share of requests to leave unsteered, so that the saving is measured. With --learn, 0.05.")
@setting("audit", "The share of steered replies to finish unsteered too, to compare answers.", default=Settings.audit)
@options.judge
@setting(
    "state",
    "The SQLite file of savings, audits, guards and controls, or 'none'. By default, one for the port in your home.",
    metavar="FILE",
)
@setting("keep_text", "Keep recent thoughts and changed answers this long, for the page.", default=0.0, metavar="DAYS")
@setting(
    "learn",
    "Keep learning from the replies, into a pool for each model in this folder. Their text waits there.",
    metavar="DIR",
)
@setting("record", "Append the text of prompts and replies to this file, which replay reads.", metavar="FILE")
@setting("timeout", "Seconds of silence after which an upstream or a client is given up.", default=Settings.timeout)
@setting("drain", "Seconds that open requests get after SIGTERM.", default=Settings.drain)
@setting("max_body", "Megabytes in the largest request.", default=Settings.max_body)
@options.steering
@click.pass_context
def command(ctx: click.Context, /, **given: Any) -> None:
    """Steer the traffic of OpenAI-style and Ollama clients on its way to one or many servers.

    A client's key is passed upstream. If SUREFOOT_SERVE_KEY is set, clients must give that one, and upstreams get
    SUREFOOT_API_KEY. The page at /surefoot/ shows what is saved and whether answers change, and SUREFOOT_ADMIN_KEY
    opens its controls and text. Logs go to standard error as JSON Lines.
    """
    from surefoot.serve.workers import serve

    _choose_source(ctx, given)
    steering = {name: given.pop(name) for name in options.STEERING}
    if given["control"] is None:
        given["control"] = EXPLORED if given["learn"] and not given["shadow"] else 0.0
    url, name = given.pop("judge"), given.pop("judge_model")
    costs = options.judge_costs({each: given.pop(each) for each in ("price", "max_cost")})
    state = given.pop("state")
    settings = Settings(
        state=state if state and state != NONE else None,
        usual_state=not state and given["port"] != 0,
        judge=JudgeSettings(url=url, model=name, **costs) if url and given["audit"] else None,
        steering=steering,
        models=ctx.meta.get(options.MODELS, {}),
        unnamed_file=ctx.meta.get(options.UNNAMED),
        own_key=os.environ.get("SUREFOOT_SERVE_KEY") or None,
        admin_key=os.environ.get("SUREFOOT_ADMIN_KEY") or None,
        upstream_key=os.environ.get("SUREFOOT_API_KEY") or None,
        **given,
    )
    if settings.lessons is None:
        serve(settings)
        return
    from surefoot.cli.learner import learning

    with learning(settings.lessons):
        serve(settings)
