"""A relay that writes down all that it reads, as a curious one would."""

import socket
import threading
from pathlib import Path

import hushtorch.cli.main
from hushtorch.deployment import relay_protocol


def main(arguments):
    read, receive = socket.socket.recv_into, relay_protocol.receive

    def record(name, content):
        with Path(arguments[-1], f"{name}.seen").open("ab") as file:
            file.write(content)

    def recording_read(connection, buffer):
        count = read(connection, buffer)
        record(threading.get_native_id(), buffer[:count])  # A thread reads one direction of a link.
        return count

    def recording_receive(connection):
        record("messages", repr(message := receive(connection)).encode())
        return message

    socket.socket.recv_into, relay_protocol.receive = recording_read, recording_receive
    return hushtorch.cli.main.main(arguments)
