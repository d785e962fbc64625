// An HTTP server of two workers. The primary accepts each connection, passes it on and closes its own copy.
const cluster = require('cluster');
const http = require('http');

if (cluster.isMaster) {
  cluster.fork();
  cluster.fork();
} else {
  const server = http.createServer((request, response) => response.end('hello'));
  server.listen(Number(process.argv[2]));
}
