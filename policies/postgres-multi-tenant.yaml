# One cluster with a database for each tenant: a database's backends and buffers share a node.
version: 1
extends: postgres-oltp
host:
  swappiness: 3
  somaxconn: {at_least: 4096}
pools:
  assign: database
when:
  # The default limits are shares of memory: on a big host, one tenant's bulk load could
  # queue gigabytes ahead of everyone's commits.
  - if: {memory: {at_least: 16GB}}
    host:
      dirty_background_bytes: 64MB
      dirty_bytes: 512MB
