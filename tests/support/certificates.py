"""Throwaway certificates, made by the openssl program."""

import subprocess
from dataclasses import replace

from tests.support.tools import require
from trainer_client import TLS


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name = folder, name
        self.cert, self._key = self._make(name, f"/CN={name}")

    def _make(self, name, subject, *options, key_type="ec -pkeyopt ec_paramgen_curve:P-256"):
        require("openssl")
        cert, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = f"openssl req -x509 -nodes -days 2 -newkey {key_type}"
        files = ["-out", cert, "-keyout", key]
        subprocess.run(
            [*command.split(), "-subj", subject, *files, *options], check=True, capture_output=True
        )
        return cert, key

    def expired(self, name):
        valid, old = self.issue(name), self._folder / f"{name}-expired.crt"
        request = ["openssl", "req", "-new", "-key", valid.key, "-subj", f"/O={name}"]
        request += ["-addext", "subjectAltName=IP:127.0.0.1"]
        signing = [
            "openssl",
            "x509",
            "-req",
            "-days",
            "-1",
            "-copy_extensions",
            "copy",
            "-out",
            old,
        ]
        signing += ["-CA", self.cert, "-CAkey", self._key]
        text = subprocess.run(request, check=True, capture_output=True).stdout
        subprocess.run(signing, input=text, check=True, capture_output=True)
        return replace(valid, cert=old)

    def issue(self, name, host="IP:127.0.0.1", **key_type):
        """With no common name, which etcd's gateway would refuse."""
        cert, key = self._make(
            f"{self._name}-{name}",
            f"/O={name}",
            *("-CA", self.cert, "-CAkey", self._key),
            *("-addext", f"subjectAltName={host}", "-addext", "basicConstraints=CA:FALSE"),
            **key_type,
        )
        return TLS(ca=self.cert, cert=cert, key=key)
