"""The page for trying a model: one document, with the shared script and the view that the task supplies."""

import base64
import hashlib
from importlib.resources import files

from snugfit.tasks.spec import TaskSpec

_POLICY = "default-src 'none'; connect-src 'self'; img-src data:; media-src data:; style-src 'unsafe-inline'"


def page_for(spec: TaskSpec) -> tuple[str, dict[str, str]]:
    """The page and its headers. Its policy lets it run this one script, and reach only its own server."""
    html, style, shared = (
        (files(__package__) / "static" / f"page.{kind}").read_text(encoding="utf-8") for kind in ("html", "css", "js")
    )
    package, _, name = spec.view.partition(":")
    script = shared + (files(package) / name).read_text(encoding="utf-8") + "start(makeView);\n"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"{_POLICY}; script-src 'sha256-{digest}'"
    content = html.replace("</style>", f"{style}</style>").replace("</script>", f"{script}</script>")
    return content, {"Content-Security-Policy": policy}
