"""The ports on which `gpuyard run` serves its routes: a plain one, and perhaps one with TLS."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

from aiohttp import web

from gpuyard.errors import InputError
from gpuyard.http_server import add_port, listening
from gpuyard.web.relay import Relay

log = logging.getLogger(__name__)

_RELOAD_EVERY = 60.0


class TlsPort:
    """An address, with the certificate in a folder that is laid out as a TLS Secret is mounted."""

    def __init__(self, address: tuple[str, int], folder: Path) -> None:
        self.address, self._folder = address, folder
        self.context = self._latest = self._load()
        self.context.sni_callback = self._use_latest

    async def reload_forever(self) -> NoReturn:
        """Follow renewals. A pair that is half written leaves the last good one in use."""
        while True:
            await asyncio.sleep(_RELOAD_EVERY)
            try:
                self._latest = self._load()
            except InputError as error:
                log.warning("%s", error)

    def _use_latest(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._latest

    def _load(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self._folder / "tls.crt", self._folder / "tls.key", password="")
        except OSError as error:
            wanted = f"tls.crt and an unencrypted tls.key in {self._folder}"
            raise InputError(f"--tls-dir: cannot use {wanted}: {error}") from None
        return context


@asynccontextmanager
async def serving(
    app: web.Application, address: tuple[str, int], tls: TlsPort | None, relay: Relay
) -> AsyncIterator[None]:
    """Serve on each port, and to the standbys, until the block ends."""
    async with listening(app, "--listen", *address) as runner:
        assert runner.server is not None
        relay.attach(runner.server)
        if tls:
            await add_port(runner, "--tls-listen", *tls.address, tls.context)
        yield
