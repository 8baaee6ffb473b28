---
- name: Install the package
  ansible.builtin.import_tasks: package.yml

- name: Look for numasteerctl
  ansible.builtin.stat:
    path: /usr/bin/numasteerctl
    get_checksum: false
    get_mime: false
    get_attributes: false
  register: numasteer_ctl
  when: ansible_check_mode

- name: Say why there is no plan
  ansible.builtin.debug:
    msg: numasteer is not installed yet, so the policy can be neither checked nor planned.
  when: ansible_check_mode and not numasteer_ctl.stat.exists

- name: Check, install and verify the policy
  when: not ansible_check_mode or numasteer_ctl.stat.exists
  block:
    - name: Check the policy
      ansible.builtin.import_tasks: check.yml

    - name: Put the policy in force
      ansible.builtin.import_tasks: policy.yml
