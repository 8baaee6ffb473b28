---
numasteer_package: ""
numasteer_policy: |
  version: 1
  extends: observe-only
