"""Where the API server is and who we are to it, found as kubectl finds them.

The `kubernetes` library runs plugins and auth providers. To import it takes most of a second, so a
plain token or certificate does without it.
"""

import asyncio
import base64
import ipaddress
import math
import os
import ssl
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import certifi

from gpuyard.errors import InputError
from gpuyard.kube.client.kubeconfig import Entry, read_context

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

# Token files are rotated in place. client-go reads them again once a minute.
REREAD_AFTER = 60.0
# A credential must still be good when the request that carries it arrives.
EXPIRY_MARGIN = 10.0
# A login that has taken this long is tried anew.
_HUNG_AFTER = 30.0


@dataclass(frozen=True)
class Identity:
    """What one request presents to the server. `expires` is in seconds since 1970."""

    headers: list[tuple[str, str]] = field(repr=False)
    tls: ssl.SSLContext
    expires: float


class _Settings(NamedTuple):
    authorization: str | None
    verify_ssl: bool
    ssl_ca_cert: str | None
    cert_file: str | None
    key_file: str | None


class Credentials:
    """One cluster and one user of a kubeconfig. It logs in at once, and again on expiry."""

    def __init__(
        self, source: str, cluster: Entry, user: Entry, namespace: str = "default"
    ) -> None:
        self.source, self.namespace = source, namespace
        self.server = str(cluster.get("server", "")).rstrip("/")
        self.tls_server_name: str | None = cluster.get("tls-server-name")
        self._cluster, self._user = cluster, user
        self._tls: dict[tuple[bytes, ...], ssl.SSLContext] = {}
        try:
            _check_url("server", self.server)
            self.proxy: str | None = cluster.get("proxy-url") or _environment_proxy(self.server)
            if self.proxy:
                _check_url("proxy", self.proxy)
        except ValueError as error:
            raise InputError(f"{source}: {error}") from None
        self._identity = self._log_in()
        self._rejected: Identity | None = None
        self._renewal: Future[Identity] | None = None
        self._renewal_began, self._lock = 0.0, threading.Lock()

    async def identity(self) -> Identity:
        """Return what to present now. Callers on any thread share one login."""
        with self._lock:
            if not self._is_stale():
                return self._identity
            renewal = self._renewal
            if (
                not renewal
                or renewal.done()
                or time.monotonic() > self._renewal_began + _HUNG_AFTER
            ):
                renewal = self._renewal = _in_daemon_thread(self._renew)
                self._renewal_began = time.monotonic()
        return await asyncio.wrap_future(renewal)

    def of_bearer(self, token: str) -> "Credentials":
        """Return credentials for the same cluster that present a token, and nothing of ours."""
        return Credentials(self.source, self._cluster, {"token": token}, self.namespace)

    def reject(self, identity: Identity) -> None:
        """Record a 401 in answer to `identity`, so that the next request logs in anew."""
        if identity is self._identity:
            self._rejected = identity

    def _is_stale(self) -> bool:
        return self._identity is self._rejected or time.time() >= self._identity.expires

    def _renew(self) -> Identity:
        self._identity = self._log_in()
        return self._identity

    def _log_in(self) -> Identity:
        try:
            # The ssl module takes keys from files only. These do not outlive the call.
            with tempfile.TemporaryDirectory() as scratch:
                user, expires = self._current_user(Path(scratch))
                is_plain = user.keys().isdisjoint(["auth-provider", "username"])
                settings = (_plain_settings if is_plain else _library_settings)(
                    self._cluster, user, scratch
                )
                headers = _impersonation(user)
                if settings.authorization:
                    headers.append(("Authorization", settings.authorization.strip()))
                return Identity(headers, self._tls_context(settings), expires)
        except Exception as error:  # The library, plugins and OpenSSL raise all kinds.
            raise InputError(f"{self.source}: cannot log in to {self.server}: {error}") from error

    def _current_user(self, scratch: Path) -> tuple[Entry, float]:
        """Return the user's fields, with a plugin's answer among them, and when they expire."""
        user = dict(self._user)
        plugin = user.pop("exec", None)
        if "tokenFile" in user:
            user.pop("token", None)
        if "tokenFile" in user or "auth-provider" in user:
            return user, time.time() + REREAD_AFTER
        if plugin is None or "token" in user:
            return user, math.inf

        answer = _run_plugin(plugin, self._cluster)
        if answer.get("token"):
            user["token"] = answer["token"]
        if answer.get("clientCertificateData"):
            pem = scratch / "client.pem"
            pem.write_text(f"{answer['clientCertificateData']}\n{answer.get('clientKeyData', '')}")
            user["client-certificate"] = user["client-key"] = str(pem)
        if expiry := answer.get("expirationTimestamp"):
            return user, datetime.fromisoformat(expiry).timestamp() - EXPIRY_MARGIN
        return user, math.inf

    def _tls_context(self, settings: _Settings) -> ssl.SSLContext:
        """Return a context that is new only if the certificates are, since pooling goes by it."""
        files = settings.ssl_ca_cert, settings.cert_file, settings.key_file
        contents = tuple(Path(file).read_bytes() for file in files if file)
        if contents not in self._tls:
            context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
            # Python 3.13 turned this on. Go does without, and older clusters' CAs fail it.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if not settings.verify_ssl:
                context.check_hostname = False
                context.verify_mode = ssl.CERT_NONE
            if settings.cert_file:
                context.load_cert_chain(settings.cert_file, settings.key_file, password="")
            self._tls = {contents: context}
        return self._tls[contents]


def load_credentials(kubeconfig: Path | None = None, context: str | None = None) -> Credentials:
    """Log in as kubectl would, or raise InputError.

    It tries `kubeconfig`, then $KUBECONFIG, then ~/.kube/config, then the pod's service account.
    """
    if kubeconfig is not None:
        return Credentials(*read_context([kubeconfig], context))
    listed = [Path(name) for name in os.environ.get("KUBECONFIG", "").split(os.pathsep) if name]
    candidates = listed or [Path("~/.kube/config").expanduser()]
    if found := [path for path in candidates if path.exists()]:
        return Credentials(*read_context(found, context))
    if context is None and (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        return _in_cluster(host, os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
    raise InputError(
        f"no kubeconfig at {', '.join(map(str, candidates))}. "
        "Pass --kubeconfig, or try gpuyard without a cluster: gpuyard sandbox"
    )


def _in_cluster(host: str, port: str) -> Credentials:
    cluster = {
        "server": f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        "certificate-authority": str(SERVICE_ACCOUNT / "ca.crt"),
    }
    return Credentials(str(SERVICE_ACCOUNT), cluster, {"tokenFile": str(SERVICE_ACCOUNT / "token")})


def _plain_settings(cluster: Entry, user: Entry, scratch: str) -> _Settings:
    def file_of(fields: Entry, name: str) -> str | None:
        if (data := fields.get(f"{name}-data")) is None:
            return fields.get(name)
        (file := Path(scratch, name)).write_bytes(base64.b64decode(data))
        return str(file)

    token = Path(user["tokenFile"]).read_text() if "tokenFile" in user else user.get("token")
    return _Settings(
        f"Bearer {token}" if token else None,
        not cluster.get("insecure-skip-tls-verify"),
        file_of(cluster, "certificate-authority"),
        file_of(user, "client-certificate"),
        file_of(user, "client-key"),
    )


def _library_settings(cluster: Entry, user: Entry, scratch: str) -> _Settings:
    from kubernetes.client import Configuration
    from kubernetes.config.kube_config import KubeConfigLoader

    if provider := user.get("auth-provider", {}).get("config"):
        # Given no authority, the library sends an OIDC refresh token to an unverified server.
        provider.setdefault("idp-certificate-authority", certifi.where())
    config = {
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
    }
    settings = Configuration()
    KubeConfigLoader(config, "it", temp_file_path=scratch).load_and_set(settings)
    files = settings.ssl_ca_cert, settings.cert_file, settings.key_file
    return _Settings(settings.api_key.get("BearerToken"), settings.verify_ssl, *files)


def _run_plugin(plugin: Entry, cluster: Entry) -> Entry:
    """Run an exec plugin. The library's loader would log a failure and go on anonymously."""
    from kubernetes.config.exec_provider import ExecProvider
    from kubernetes.config.kube_config import ConfigNode

    provider = ExecProvider(ConfigNode("exec", plugin), None, ConfigNode("cluster", cluster))
    try:
        answer: Entry = provider.run()
    except FileNotFoundError:
        hint = plugin.get("installHint") or ""
        raise ValueError(f"{plugin['command']} is not installed. {hint}".strip()) from None
    if not (answer.get("token") or answer.get("clientCertificateData")):
        raise ValueError(f"{plugin['command']} gave neither a token nor a certificate")
    return answer


def _impersonation(user: Entry) -> list[tuple[str, str]]:
    single = {"as": "Impersonate-User", "as-uid": "Impersonate-Uid"}
    headers = [(header, str(user[name])) for name, header in single.items() if name in user]
    headers += [("Impersonate-Group", group) for group in user.get("as-groups", [])]
    for key, values in user.get("as-user-extra", {}).items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return headers


def _check_url(what: str, url: str) -> None:
    parts = urlsplit(str(url))
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"the cluster's {what} must be an http:// or https:// address")


def _environment_proxy(server: str) -> str | None:
    """Apply HTTPS_PROXY and NO_PROXY as Go does: with CIDR ranges, and never to loopback."""
    parts = urlsplit(server)
    with suppress(ValueError):
        if parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback:
            return None
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None
    from requests.utils import get_environ_proxies

    proxy = get_environ_proxies(server).get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _in_daemon_thread(log_in: Callable[[], Identity]) -> Future[Identity]:
    """Log in on a thread that, unlike `asyncio.to_thread`'s, cannot keep the process alive."""
    outcome: Future[Identity] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(log_in())
        except InputError as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
