---
# The daemon loads whatever is saved in /etc/numasteer, so the policy is tried in a copy of that
# directory, where it still meets its drop-ins and the files that it extends.
- name: Check and plan the policy in a copy of its directory
  ansible.builtin.shell:
    cmd: |
      set -e
      trial=$(mktemp -d)
      trap 'rm -rf "$trial"' EXIT
      cp -a /etc/numasteer/. "$trial"
      rm -f "$trial/policy.yaml"
      (umask 022 && cat >"$trial/policy.yaml")
      numasteerctl check "$trial/policy.yaml" >&2
      numasteerctl plan "$trial/policy.yaml"
    stdin: "{{ numasteer_policy_text }}"
  register: numasteer_plan
  check_mode: false
  changed_when: false

- name: Show the plan
  ansible.builtin.debug:
    var: numasteer_plan.stdout_lines
  when: ansible_check_mode or ansible_diff_mode
