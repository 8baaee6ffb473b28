---
- name: Find the package manager
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", pkg_mgr]
  when: ansible_facts.pkg_mgr is not defined

- name: Install from the repositories
  ansible.builtin.package:
    name: numasteer
  when: not numasteer_package

- name: Copy the package
  ansible.builtin.copy:
    src: "{{ numasteer_package }}"
    dest: "{{ numasteer_package_copy }}"
    mode: "0644"
  register: numasteer_copied
  when: numasteer_package | length > 0

# In check mode, a package that would be copied is not there to look at.
- name: Install the copy
  when: numasteer_package | length > 0 and not (ansible_check_mode and numasteer_copied is changed)
  block:
    - name: Install the deb
      ansible.builtin.apt:
        deb: "{{ numasteer_package_copy }}"
        install_recommends: false
      when: ansible_facts.pkg_mgr == "apt"

    - name: Install the RPM, which is not signed
      ansible.builtin.dnf:
        name: "{{ numasteer_package_copy }}"
        disable_gpg_check: true
      when: ansible_facts.pkg_mgr != "apt"
