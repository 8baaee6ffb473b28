# Many short transactions. It names no engine: extend it, and add an `engine` section.
version: 1
host:
  numa_balancing: off
  autogroup: off
  transparent_hugepages: never
  # No pool: the kernel aligns new segments, and `memory.huge_pages` does the rest.
  hugepages: transparent
  zone_reclaim: 0
placement:
  strategy: adaptive
