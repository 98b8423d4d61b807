"""The TLS session, with no sockets, and against OpenSSL's own command."""

import os
import socket
import ssl
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranklink import Error
from ranklink.tls import TlsCodec
from tests.tools.patience import PATIENCE

KEY = bytes(range(32))


def connected(server_key=KEY):
    client, server = TlsCodec(KEY, is_server=False), TlsCodec(server_key, is_server=True)
    for sender, receiver in ((client, server), (server, client), (client, server)):
        receiver.decrypt(sender.encrypt(b""))
    assert (client.is_established, server.is_established) == (True, True)
    return client, server


@given(st.lists(st.integers(0, 400_000), max_size=3), st.integers(1, 300_000))
def test_bytes_arrive_whole_however_the_ciphertext_is_cut(sizes, step):
    client, server = connected()
    sent = [os.urandom(size) for size in sizes]
    wire = b"".join(map(client.encrypt, sent))
    step = max(step, len(wire) // 500)
    parts = (wire[at : at + step] for at in range(0, len(wire), step))
    assert b"".join(map(server.decrypt, parts)) == b"".join(sent)


@given(st.data())
def test_no_altered_byte_is_delivered(data):
    client, server = connected()
    sent = [bytes([number]) * 20 for number in range(4)]
    wire = b"".join(map(client.encrypt, sent))
    start, end = (data.draw(st.integers(0, len(wire))) for _ in range(2))
    altered = wire[:start] + data.draw(st.binary(max_size=3)) + wire[end:]
    received = b""
    try:
        for at in range(len(altered)):
            received += server.decrypt(altered[at : at + 1])
    except Error as error:
        assert "altered on the way" in str(error)  # noqa: PT017
    assert b"".join(sent).startswith(received)


def test_another_key_fails_the_handshake():
    with pytest.raises(Error, match="handshake"):
        connected(bytes(32))


def test_a_recorded_connection_cannot_be_replayed():
    client, server = TlsCodec(KEY, is_server=False), TlsCodec(KEY, is_server=True)
    server.decrypt(hello := client.encrypt(b""))
    client.decrypt(server.encrypt(b""))
    with pytest.raises(Error, match="handshake"):
        TlsCodec(KEY, is_server=True).decrypt(hello + client.encrypt(b"again"))


def test_openssl_s_client_sees_tls_13_with_the_key_and_a_key_exchange():
    server, received = TlsCodec(KEY, is_server=True), b""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        command = ["openssl", "s_client", "-connect", address, "-psk", KEY.hex(), "-ign_eof"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(command, **pipes) as client:
            client.stdin.write(b"ping\n")
            client.stdin.flush()
            with listener.accept()[0] as connection:
                connection.settimeout(PATIENCE)
                while received != b"ping\n":
                    ciphertext = connection.recv(1 << 16)
                    assert ciphertext
                    received += server.decrypt(ciphertext)
                    connection.sendall(server.encrypt(b""))
            said = client.communicate(timeout=PATIENCE)[0].decode()
    assert "Reused, TLSv1.3, Cipher is TLS_AES_128_GCM_SHA256" in said
    assert "Temp Key" in said or "Negotiated TLS1.3 group" in said
    assert "Session Ticket" not in said


def test_a_server_with_a_certificate_and_no_key_is_refused(tmp_path):
    files = tmp_path / "certificate", tmp_path / "key"
    kind = ["-newkey", "ed25519", "-nodes", "-subj", "/CN=ranklink"]
    command = ["openssl", "req", "-x509", *kind, "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True, timeout=PATIENCE)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*files)
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    server, client = context.wrap_bio(incoming, outgoing, True), TlsCodec(KEY, is_server=False)
    incoming.write(client.encrypt(b""))
    with pytest.raises(ssl.SSLWantReadError):
        server.do_handshake()
    with pytest.raises(Error, match="certificate verify failed"):
        client.decrypt(outgoing.read())
    assert not client.is_established
