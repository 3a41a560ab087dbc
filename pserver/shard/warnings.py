"""What is wrong on a shard although training goes on. Replies and the status carry it."""

import logging
import threading

from pserver_proto.errors import wire_message

log = logging.getLogger(__name__)


class Warnings:
    """At most one stands for each subject, and its text stays, so that a client shows it once."""

    def __init__(self) -> None:
        self.texts: tuple[str, ...] = ()
        self._by_subject: dict[str, str] = {}
        self._lock = threading.Lock()

    def post(self, subject: str, text: str) -> None:
        with self._lock:
            if subject not in self._by_subject:
                log.warning("%s", text)
                self._by_subject[subject] = wire_message(text)
                self.texts = tuple(self._by_subject.values())

    def get(self, subject: str) -> str | None:
        return self._by_subject.get(subject)

    def withdraw(self, subject: str) -> None:
        with self._lock:
            self._by_subject.pop(subject, None)
            self.texts = tuple(self._by_subject.values())
