//! Network namespaces and veth pairs for tests, benchmarks and the demo.
