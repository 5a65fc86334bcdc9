"""Where work runs: devices, hosts, threads, compiled programs, and every tuned size."""
