"""The page as one document, which may run its own script and nothing else. It holds no data."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files


@cache
def document() -> tuple[bytes, dict[str, str]]:
    """Its body and headers."""
    html, style, *scripts = (
        (files("surefoot.serve.dashboard") / "assets" / name).read_text("utf-8")
        for name in ("page.html", "page.css", "parts.js", "charts.js", "page.js")
    )
    script = "\n".join(scripts)
    hashes = [f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'" for text in (style, script)]
    policy = (
        "default-src 'none'; style-src {}; script-src {}; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
    body = html.replace("<style></style>", f"<style>{style}</style>").replace("</script>", f"{script}</script>")
    return body.encode(), {
        "Content-Type": "text/html; charset=utf-8",
        "Content-Security-Policy": policy.format(*hashes),
        # An engine's own chat page is forwarded, so it has this origin too, and must not reach into this window.
        "Cross-Origin-Opener-Policy": "same-origin",
        "Referrer-Policy": "same-origin",
    }
