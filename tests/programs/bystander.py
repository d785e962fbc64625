"""Opens and uses connections as its input says, and answers each line with its number.

open       connects, and leaves the connection alone
echo N     echoes one message on connection N
close N    closes connection N
thread     connects in a new thread, which echoes for good; prints the thread's id
"""

import socket
import sys
import threading

PEER = (sys.argv[1], int(sys.argv[2]))


def echo_for_good() -> None:
    connection = socket.create_connection(PEER)
    print(f"thread {threading.get_native_id()} ", flush=True)
    while message := connection.recv(4096):
        connection.sendall(message)


def main() -> None:
    connections = []
    for number, line in enumerate(sys.stdin):
        match line.split():
            case ["open"]:
                connections.append(socket.create_connection(PEER))
            case ["echo", index]:
                connections[int(index)].sendall(connections[int(index)].recv(4096))
            case ["close", index]:
                connections[int(index)].close()
            case ["thread"]:
                threading.Thread(target=echo_for_good, daemon=True).start()
        print(f"done {number};", flush=True)


main()
