"""Echoes one connection, with a thread that reads and another that writes."""

import queue
import socket
import sys
import threading


def write_all(connection: socket.socket, messages: "queue.Queue[bytes]") -> None:
    while message := messages.get():
        connection.sendall(message)


def main() -> None:
    connection, _ = socket.create_server(("", int(sys.argv[1]))).accept()
    messages: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=write_all, args=(connection, messages)).start()
    while message := connection.recv(4096):
        messages.put(message)
    messages.put(b"")


main()
