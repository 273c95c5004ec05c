"""`snugfit serve`: listen, load the model, and answer until stopped."""

import ipaddress
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn

from snugfit.api.loading import load
from snugfit.errors import SettingsError
from snugfit.runtime import threads
from snugfit.serving.app import make_app
from snugfit.serving.service import Service
from snugfit.utils.messages import showing_messages

log = logging.getLogger(__name__)
GRACE_SECONDS = 5
"""For the requests in hand, after a signal to stop."""


@contextmanager
def serving(
    run: str, host: str, port: int, api_key: str | None, device: str | None = None, memory: str | None = None,
    special_tokens: bool | None = None,
) -> Iterator[tuple[uvicorn.Server, socket.socket]]:  # fmt: skip
    """The port is taken first, so that a busy one fails before the model is read."""
    try:
        listening = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise SettingsError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from None
    with listening:
        # Without this, a small answer waits for the client's delayed acknowledgement.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        opened = load(run, device=device, memory=memory, special_tokens=special_tokens)
        address, port = listening.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        with showing_messages(quiet=False):
            if not (is_local or api_key):
                log.warning("Anyone who can reach this machine can use the model. Set SNUGFIT_API_KEY to prevent that.")
            log.info(
                f"Serving {run} at http://{f'[{address}]' if ':' in address else address}:{port}. Ctrl-C stops it."
            )
        service = Service(opened._predictor, opened.path.resolve().name)
        try:
            app = make_app(service, api_key, address if is_local else None)
            config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=GRACE_SECONDS)
            with threads.chosen():
                yield uvicorn.Server(config), listening
        finally:
            service.close()


def serve(run: str, host: str = "127.0.0.1", port: int = 8000, api_key: str | None = None, **options: Any) -> None:
    key = api_key or os.environ.get("SNUGFIT_API_KEY")
    with serving(run, host, port, key, **options) as (server, listening), suppress(KeyboardInterrupt):
        server.run([listening])
