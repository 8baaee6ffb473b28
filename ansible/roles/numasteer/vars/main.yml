---
numasteer_policy_file: /etc/numasteer/policy.yaml
# JSON is YAML too, and no value can be mistaken for another type in it.
numasteer_policy_text: >-
  {{ numasteer_policy if numasteer_policy is string else numasteer_policy | to_nice_json }}
numasteer_package_copy: /var/cache/{{ numasteer_package | basename }}
