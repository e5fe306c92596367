"""One certificate authority for the lab, and the kubeconfigs signed by it."""

import base64
import datetime
import ipaddress
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "gpusteward-lab")])
_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=True,
    key_cert_sign=True,
    crl_sign=True,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


@dataclass(frozen=True)
class Identity:
    """A certificate and its key, kept side by side as STEM.crt and STEM.key."""

    stem: Path

    @property
    def certificate(self) -> Path:
        return Path(f"{self.stem}.crt")

    @property
    def key(self) -> Path:
        return Path(f"{self.stem}.key")


def create_authority(authority: Identity) -> None:
    """Write a self-signed certificate authority."""
    key = _new_key(authority)
    builder = (
        _builder(_AUTHORITY, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_CERTIFICATES, critical=True)
    )
    _sign(builder, key, authority)


def issue(
    authority: Identity, stem: Path, user: str, group: str = "", hosts: Sequence[str] = ()
) -> Identity:
    """Issue a certificate that is good both for a client and for a server of these hosts."""
    identity = Identity(stem)
    signer = serialization.load_pem_private_key(authority.key.read_bytes(), password=None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    # X.509 advises 64 characters at most, which a node's user name can pass.
    with warnings.catch_warnings(action="ignore"):
        subject = [x509.NameAttribute(NameOID.COMMON_NAME, user, _validate=False)]
    if group:
        subject.append(x509.NameAttribute(NameOID.ORGANIZATION_NAME, group))
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH])
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    builder = _builder(x509.Name(subject), _new_key(identity))
    builder = builder.add_extension(uses, critical=False).add_extension(issuer, critical=False)
    if hosts:
        names = x509.SubjectAlternativeName(map(_host, hosts))
        builder = builder.add_extension(names, critical=False)
    _sign(builder, signer, identity)
    return identity


def write_kubeconfig(path: Path, server: str, authority: Identity, user: Identity) -> Path:
    def embedded(file: Path) -> str:
        return base64.b64encode(file.read_bytes()).decode()

    name = "gpusteward-lab"
    cluster = {"server": server, "certificate-authority-data": embedded(authority.certificate)}
    credentials = {
        "client-certificate-data": embedded(user.certificate),
        "client-key-data": embedded(user.key),
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": credentials}],
    }
    path.touch(mode=0o600)
    path.write_text(json.dumps(config, indent=2))
    return path


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _new_key(identity: Identity) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    identity.key.touch(mode=0o600)
    identity.key.write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    return key


def _builder(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return x509.CertificateBuilder(
        issuer_name=_AUTHORITY,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(hours=1),
        not_valid_after=now + datetime.timedelta(days=365),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _sign(builder: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey, to: Identity) -> None:
    certificate = builder.sign(key, hashes.SHA256())
    to.certificate.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
