# numasteer's policy. As installed it only watches the running cluster: it changes no setting,
# pins no backend and moves no page.
#
# The daemon reloads this file and policy.d/*.yaml when they change. Preview a change with
# `numasteerctl plan FILE`. The keys are in /usr/share/doc/numasteer/policy.md.
version: 1
extends: observe-only

# To steer the cluster, still with no host setting changed:
#placement:
#  strategy: adaptive

# With several clusters on this host, name one:
#engine:
#  data_dir: /var/lib/postgresql/15/main
