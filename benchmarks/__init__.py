"""Speed, memory and fidelity, measured beside other engines. See docs/performance.md."""
