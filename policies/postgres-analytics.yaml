# Few long queries that scan and hash, with parallel workers on every node.
version: 1
extends: postgres-oltp
host:
  swappiness: 10
  disk_readahead: {at_least: 4MB}
pools:
  assign: spread
placement:
  # Scans touch everything, so bandwidth counts for more than locality.
  strategy: interleave
when:
  - if: {nodes: {at_least: 2}}
    host:
      page_cache_spread: on
  - if: {virtual: false}
    host:
      cpu_governor: performance
