"""Gateways on loopback, to stand between a client and a real server."""

import contextlib
import datetime
import ipaddress
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.serving.support import http


def write_identity(path):
    """Writes a self-signed certificate for 127.0.0.1 and its key, in one PEM file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=gateway"), datetime.timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(host, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    path.write_bytes(
        certificate.public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
    return path


@contextlib.contextmanager
def rest_gateway(server, intercept, identity=None):
    """Forwards /ml/... to `server`, unless `intercept(request)` gives a code and a body."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (answer := intercept(self)) is None:
                url = f"http://127.0.0.1:{server.rest_api_port}{self.path.removeprefix('/ml')}"
                reply = http.request(self.command, url, content=self.body)
                answer = reply.status_code, reply.content
            self.send_response(answer[0])
            self.send_header("Content-Length", str(len(answer[1])))
            self.end_headers()
            self.wfile.write(answer[1])

        do_GET = do_POST = forward

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as gateway:
        if identity:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=identity)
            context.load_cert_chain(identity)
            context.verify_mode = ssl.CERT_REQUIRED
            gateway.socket = context.wrap_socket(gateway.socket, server_side=True)
        threading.Thread(target=gateway.serve_forever, args=(0.01,)).start()
        try:
            yield f"http{'s' if identity else ''}://127.0.0.1:{gateway.server_port}/ml/v1/models/m"
        finally:
            gateway.shutdown()


@contextlib.contextmanager
def grpc_gateway(server, token, identity):
    """Forwards calls that come with that `authorization`, over mutual TLS."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, call):
            def forward(request, context):
                if dict(call.invocation_metadata).get("authorization") != token:
                    context.abort(grpc.StatusCode.UNAUTHENTICATED, "who are you?")
                return channel.unary_unary(call.method)(request)

            return grpc.unary_unary_rpc_method_handler(forward)

    pem, gateway = identity.read_bytes(), grpc.server(ThreadPoolExecutor(2), [Handler()])
    port = gateway.add_secure_port(
        "127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)], pem, True)
    )
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        gateway.start()
        try:
            yield f"grpcs://127.0.0.1:{port}/m"
        finally:
            gateway.stop(0).wait()
