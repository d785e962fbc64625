"""Echoes until an empty datagram, and then uses up its descriptors.

At the next byte of its connection it makes a call that only the kernel serves, and answers with its unread datagrams.
"""

import contextlib
import os
import resource
import select
import socket
import sys

address = ("0.0.0.0", int(sys.argv[1]))
udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
udp.bind(address)
listener = socket.create_server(address)
print("ready", flush=True)
tcp = listener.accept()[0]
while True:
    if tcp in select.select([tcp, udp], [], [])[0]:
        tcp.sendall(tcp.recv(4096))
        continue
    datagram, peer = udp.recvfrom(4096)
    if not datagram:
        break
    udp.sendto(datagram, peer)

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
with contextlib.suppress(OSError):
    while True:
        os.dup(0)
print("full", flush=True)
tcp.recv(1)
udp.setsockopt(socket.IPPROTO_IP, socket.IP_RECVOPTS, 1)
with contextlib.suppress(BlockingIOError):
    while True:
        tcp.sendall(udp.recv(9, socket.MSG_DONTWAIT))
tcp.close()
