/* An echo server for one connection, to be linked statically. Its argument is the port. */
#include <netinet/in.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc != 2)
        return 2;
    struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(atoi(argv[1])) };
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1))
        return 1;

    int connection = accept(listener, NULL, NULL);
    char buffer[4096];
    ssize_t length;
    while ((length = read(connection, buffer, sizeof buffer)) > 0)
        if (write(connection, buffer, length) != length)
            return 1;
    return length < 0;
}
