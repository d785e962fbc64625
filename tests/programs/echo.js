// An echo server on Node. Its argument is the port.
"use strict";

require("net")
  .createServer((socket) => socket.pipe(socket))
  .listen(Number(process.argv[2]));
