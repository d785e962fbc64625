"""A gRPC echo service: `rpc.py serve PORT`, and `rpc.py ask ADDRESS SECONDS`."""

import asyncio
import sys
import time

import grpc


async def serve(port):
    async def echo(request, _context):
        return request

    server = grpc.aio.server()
    methods = {"Say": grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", methods)])
    server.add_insecure_port(f"0.0.0.0:{port}")
    await server.start()
    await server.wait_for_termination()


def ask(address, seconds):
    say = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]).unary_unary("/Echo/Say")
    say(b"", wait_for_ready=True)
    times, start = [], time.perf_counter()
    while (sent := time.perf_counter()) < start + seconds:
        message = b"%032d" % len(times)
        assert say(message) == message
        times.append(time.perf_counter() - sent)
    print("rate", len(times) / (sent - start), "p99", sorted(times)[len(times) * 99 // 100] * 1e6)


if sys.argv[1] == "serve":
    asyncio.run(serve(sys.argv[2]))
else:
    ask(sys.argv[2], float(sys.argv[3]))
