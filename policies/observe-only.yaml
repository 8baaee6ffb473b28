# Watches the running cluster. It changes no setting or weight, pins no backend and moves no page.
version: 1
engine:
  mode: attach
placement:
  strategy: off
memory:
  huge_pages: off
weights: off
