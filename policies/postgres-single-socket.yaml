# A host with one node: kernel settings only, since there is nothing to place.
version: 1
extends: postgres-oltp
host:
  swappiness: 3
placement:
  strategy: off
when:
  # One socket can still be several nodes (AMD's NPS, Intel's sub-NUMA clustering).
  - if: {nodes: {at_least: 2}}
    placement:
      strategy: interleave
