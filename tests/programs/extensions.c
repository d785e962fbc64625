/* A client of an echo server that prints what the header's functions say. It is both C and C++. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../../include/sidelane.h"

int main(int argc, char **argv)
{
    struct sockaddr_in server;
    int fd = socket(AF_INET, SOCK_STREAM, 0), unconnected = sidelane_is_accelerated(fd), warmed = 0, round;

    memset(&server, 0, sizeof server);
    if (argc != 3 || inet_pton(AF_INET, argv[1], &server.sin_addr) != 1)
        return 2;
    server.sin_family = AF_INET;
    server.sin_port = htons((unsigned short)atoi(argv[2]));
    if (connect(fd, (struct sockaddr *)&server, sizeof server) != 0)
        return 3;

    for (round = 0; round < 500; round++) {
        int echo = -1;
        errno = EDOM;
        warmed += sidelane_warm(fd);
        if (errno != EDOM)
            return 4;
        if (write(fd, &round, sizeof round) < 0 || recv(fd, &echo, sizeof echo, MSG_WAITALL) < 0 || echo != round)
            return 5;
    }
    printf("present %d, accelerated %d, warmed %d, others %d\n", sidelane_is_present(), sidelane_is_accelerated(fd),
           warmed, unconnected + sidelane_is_accelerated(-1) + sidelane_is_accelerated(1) + sidelane_warm(-1));
    return 0;
}
