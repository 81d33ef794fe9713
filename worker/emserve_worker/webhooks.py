"""Calling webhooks, signed as Standard Webhooks specifies."""

import base64
import hmac
import logging
import threading
import time
from contextlib import suppress

import httpx
import pydantic_core
from sqlalchemy import Engine, Row

from emserve.errors import InvalidRequest, Unavailable
from emserve.logs import log_context
from emserve.settings import Settings, signing_key
from emserve.store.webhooks import check_webhook_url, claim_delivery, record_delivery

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10
CALLS_AT_ONCE = 8
SENT_FIELDS = ("id", "name", "metadata", "status", "dataset_id", "result", "warnings", "error")


class WebhookSender:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self._settings = settings
        self._engine = engine
        self._calls: list[threading.Thread] = []

    def send_due(self) -> None:
        """Each call has a thread, so that a slow receiver holds up no other."""
        self._calls = [call for call in self._calls if call.is_alive()]
        lease_seconds = TIMEOUT_SECONDS + self._settings.lease_seconds
        while len(self._calls) < CALLS_AT_ONCE and (fit := claim_delivery(self._engine, lease_seconds)):
            self._calls.append(threading.Thread(target=self._deliver, args=[fit], daemon=True))
            self._calls[-1].start()

    def _deliver(self, fit: Row) -> None:
        with log_context(fit_id=fit.id), suppress(Unavailable):
            error = self._call(fit)
            logger.info("Called the webhook", extra={"error": error})
            record_delivery(self._engine, fit.id, error, self._settings.webhook_retry_seconds)

    def _call(self, fit: Row) -> str | None:
        """What went wrong, if anything did."""
        url = fit.webhook["url"]
        try:
            check_webhook_url(url, self._settings)  # the list may have changed since submission
        except InvalidRequest as refusal:
            return refusal.detail
        data = {name: getattr(fit, name) for name in SENT_FIELDS}
        body = pydantic_core.to_json(
            {"type": f"fit.{fit.status}", "timestamp": fit.finished_at, "data": data}
        )
        headers = self._signed_headers(f"msg_{fit.id.removeprefix('fit_')}", body)
        try:
            # Streamed, so that the reply's body is never read.
            with httpx.stream(
                "POST", url, content=body, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=False
            ) as reply:
                return None if reply.is_success else f"The receiver answered {reply.status_code}."
        except (httpx.HTTPError, OverflowError, UnicodeError) as error:
            return f"The receiver was not reached ({type(error).__name__})."

    def _signed_headers(self, message_id: str, body: bytes) -> dict[str, str]:
        assert self._settings.webhook_secret is not None
        timestamp = str(int(time.time()))
        signed = f"{message_id}.{timestamp}.".encode() + body
        signature = hmac.digest(signing_key(self._settings.webhook_secret), signed, "sha256")
        return {
            "content-type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
