"""Why a request was not steered, and what an operator can do about it."""

REASONS = {
    "off": (
        "A client, a setting or a control turned steering off.",
        "Nothing, if that is meant. Controls are listed below.",
    ),
    "guard": (
        "Audits showed too many changed answers for this model and task, so the guard stopped steering it.",
        "Read the changed answers, or fit a policy to this traffic with `surefoot learn`. Then reset the guard below.",
    ),
    "control": ("Left alone to measure the saving.", "Once the interval is narrow enough, drop `--control`."),
    "shadow": ("The proxy only watches.", "Start it without `--shadow`, and with `--audit 0.05`, to save tokens."),
    "unread": ("Shadow could not follow the reply.", "Run `surefoot doctor` on the engine."),
    "route": (
        "The route is not one that is steered, or the body was compressed.",
        "Use the chat, completions, responses or messages route, with no Content-Encoding.",
    ),
    "model": ("No upstream lists the model that was named.", "Have clients use a name from `/v1/models`."),
    "engine": (
        "The server can't go on from the middle of a thought, or the model is in the cloud.",
        "Serve the model with vLLM, SGLang, llama.cpp or Ollama. `surefoot doctor` tells what is missing.",
    ),
    "thinking_off": ("The request turned thinking off.", "Nothing: there is no thought to shorten."),
    "no_thinking": (
        "The model answered without a thought.",
        "Nothing, unless it should think. Then run `surefoot doctor` on it.",
    ),
    "unknown_markers": (
        "The model marks its thoughts in a way that surefoot doesn't know.",
        "Add its markers as a family in the `--config` file, as docs/families.md shows.",
    ),
    "media": ("The request has images or audio.", "Nothing: these can't be resumed."),
    "logprobs": (
        "The request asks for log-probabilities.",
        "Have clients leave out `logprobs` if they don't read them.",
    ),
    "grammar": ("The request has a regex or a grammar.", "Use a JSON schema instead, where one will do."),
    "prefill": ("The last message is the assistant's.", "Have clients end with the user's or a tool's message."),
    "stored": (
        "The client may want a response or a stream that the engine keeps.",
        "Have clients send `store: false`.",
    ),
    "tools": (
        "The engine can't keep these tools over a cut.",
        "See which engines and flags can, under Tools and schemas in docs/proxy.md.",
    ),
    "schema": (
        "The engine can't keep the schema over a cut.",
        "Use the chat route. docs/proxy.md lists the engines that can, under Tools and schemas.",
    ),
    "stop": (
        "A stop string is a thinking marker or very long, or there are over 64.",
        "Have clients drop those stop strings.",
    ),
    "setting": (
        "A setting has the wrong type, or would change its meaning over a cut.",
        "Look for `min_tokens`, `echo` or a thinking budget in the clients' requests.",
    ),
    "size": ("The request is too large to steer without holding up others.", "Send a smaller body, or a lower `n`."),
    "cannot_resume": (
        "The engine refused something that steering needs, or started the thought again.",
        "Run `surefoot doctor` on the engine, and read the `warning` in the log.",
    ),
    "nothing_to_skip": (
        "The thought ended before it was safe to cut.",
        "Nothing: short thoughts are often like this. If audits show room under the limit, try the `eager` preset.",
    ),
    "open_request": (
        "The request asks for high effort, has no text, or is of a kind that the policy was not fitted to.",
        "Lower the effort where it isn't needed, or fit a policy to this traffic with `surefoot learn`.",
    ),
    "late": (
        "The engine had finished the thought before the cut could be made.",
        "Little is lost. If it is common, run the proxy nearer the engine, or with more `--workers`.",
    ),
    "limit": ("There was no room for an ending within `max_tokens`.", "Have clients allow more tokens."),
    "window": ("There was no room for an ending in the context.", "Start the engine with a longer context."),
    "cap": ("The reply had been cut 32 times already.", "Use a preset that ends the thought, such as `default`."),
    "busy": (
        "A cut would have waited longer for the engine than it was worth.",
        "Send all of the engine's traffic through the proxy, turn on its prefix cache, or add a replica.",
    ),
    "failure": ("Detection, retrieval or the policy failed.", "Read the `warning` of these requests in the log."),
}
UNKNOWN = ("Another release of surefoot gave this reason.", "See docs/proxy.md.")
