---
- name: Replace the policy, and put the old one back if the daemon refuses it
  block:
    - name: Install the policy
      ansible.builtin.copy:
        content: "{{ numasteer_policy_text }}"
        dest: "{{ numasteer_policy_file }}"
        owner: root
        group: root
        mode: "0644"
        backup: true
      register: numasteer_installed

    - name: Start the service
      ansible.builtin.systemd:
        name: numasteer
        enabled: true
        state: started

    # Not a handler: verifying needs it now, and only the rescue below can undo a refusal.
    - name: Reload
      ansible.builtin.command: numasteerctl reload
      changed_when: true
      when: numasteer_installed is changed

  rescue:
    - name: Put the old policy back
      ansible.builtin.command:
        argv: [mv, "{{ numasteer_installed.backup_file }}", "{{ numasteer_policy_file }}"]
      changed_when: true
      when: numasteer_installed.backup_file is defined

    - name: Report the refusal
      ansible.builtin.fail:
        msg: "{{ ansible_failed_result.stderr | default(ansible_failed_result.msg) }}"

- name: Verify the host
  ansible.builtin.command:
    argv: [numasteerctl, verify, "{{ numasteer_policy_file }}"]
  changed_when: false
