# Watches the running cluster. It changes no setting or weight, pins no backend, moves no page and ends no query.
version: 1
engine:
  mode: attach
placement:
  strategy: off
memory:
  huge_pages: off
  guard: report
weights: off
