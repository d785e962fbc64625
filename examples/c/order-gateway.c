/* Turns price ticks that arrive over UDP into orders on a TCP session, on one thread with the direct level.
 *
 *     cc -O2 -o order-gateway order-gateway.c $(pkg-config --cflags --libs sidelane-direct)
 *     sudo ./order-gateway eth1 192.0.2.1:9000 192.0.2.7:7000 100
 *
 * A tick is a sequence number and a price. One at or below the limit draws an order: `B`, the tick, and a quantity.
 * Each number is a big-endian uint32_t. The exchange acknowledges an order with one byte, and ends the day by closing.
 */
#include <arpa/inet.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <sidelane_direct.h>

enum { TICK_LEN = 8, ORDER_LEN = 13, QUANTITY = 10, WARM_EVERY_NS = 100000 };

struct gateway {
    sidelane_socket session;
    sidelane_prepared *order;
    uint32_t limit;
    bool is_open, is_over;
    size_t sent, acknowledged;
};

static int on_tick(sidelane_stack *stack, struct gateway *gateway, const unsigned char *tick)
{
    uint32_t price;
    memcpy(&price, tick + 4, sizeof price);
    if (ntohl(price) > gateway->limit)
        return 0;
    gateway->sent++;
    sidelane_prepared_patch(gateway->order, 1, tick, TICK_LEN);
    return sidelane_tcp_send_prepared(stack, gateway->session, gateway->order);
}

static int handle(sidelane_stack *stack, const sidelane_event *event, void *argument)
{
    struct gateway *gateway = argument;
    switch (event->kind) {
    case SIDELANE_DATAGRAM:
        return gateway->is_open && event->len == TICK_LEN ? on_tick(stack, gateway, event->bytes) : 0;
    case SIDELANE_CONNECTED:
        gateway->is_open = true;
        puts("trading");
        fflush(stdout);
        break;
    case SIDELANE_DATA:
        gateway->acknowledged += event->len;
        break;
    case SIDELANE_FINISHED:
        gateway->is_open = false;
        gateway->is_over = true;
        break;
    case SIDELANE_FAILED:
        return -event->error;
    }
    return 0;
}

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int checked(int result)
{
    if (result < 0) {
        fprintf(stderr, "%s\n", sidelane_error());
        exit(1);
    }
    return result;
}

static bool parse_address(const char *text, struct sockaddr_in *address)
{
    char host[INET_ADDRSTRLEN], rest;
    unsigned port;
    if (sscanf(text, "%15[0-9.]:%5u%c", host, &port, &rest) != 2 || port > UINT16_MAX)
        return false;
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
    return inet_pton(AF_INET, host, &address->sin_addr) == 1;
}

int main(int argc, char **argv)
{
    struct gateway gateway = {0};
    struct sockaddr_in feed, exchange;
    char rest;
    if (argc != 5 || !parse_address(argv[2], &feed) || !parse_address(argv[3], &exchange) ||
        sscanf(argv[4], "%" SCNu32 "%c", &gateway.limit, &rest) != 1) {
        fputs("usage: order-gateway INTERFACE FEED_ADDRESS:PORT EXCHANGE_ADDRESS:PORT LIMIT\n", stderr);
        return 2;
    }

    const unsigned char order[ORDER_LEN] = {[0] = 'B', [ORDER_LEN - 1] = QUANTITY};
    sidelane_stack *stack;
    sidelane_socket ticks;
    checked(sidelane_prepared_new(order, sizeof order, &gateway.order));
    checked(sidelane_stack_open(argv[1], &stack));
    if (IN_MULTICAST(ntohl(feed.sin_addr.s_addr)))
        checked(sidelane_udp_join(stack, (struct sockaddr *)&feed, NULL, sizeof feed, &ticks));
    else
        checked(sidelane_udp_bind(stack, (struct sockaddr *)&feed, sizeof feed, &ticks));
    checked(sidelane_tcp_connect(stack, (struct sockaddr *)&exchange, sizeof exchange, &gateway.session));

    int64_t warmed = now_ns();
    while (!gateway.is_over) {
        /* Orders are rare, so without this each would find its code and data evicted from the caches. */
        if (checked(sidelane_stack_poll(stack, handle, &gateway)) == 0 && now_ns() - warmed >= WARM_EVERY_NS) {
            sidelane_tcp_warm(stack, gateway.session, ORDER_LEN);
            warmed = now_ns();
        }
    }
    printf("%zu orders sent, %zu acknowledged\n", gateway.sent, gateway.acknowledged);
    sidelane_prepared_free(gateway.order);
    return checked(sidelane_stack_close(stack));
}
