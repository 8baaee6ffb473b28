# For units/pack-rpm, which gives the version, the built tree and its list of files.
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _build_id_links none
# Every rpm from RHEL 8's on reads this.
%global _binary_payload w6.xzdio

Name: numasteer
Version: %{package_version}
Release: 1
Summary: Host tuning and NUMA placement for PostgreSQL
License: MIT OR Apache-2.0
Group: Applications/Databases
Packager: numasteer developers
Requires(post): /usr/sbin/groupadd

%description
Tunes a Linux host for PostgreSQL, measures how much of the server's shared
memory access crosses NUMA nodes, and moves workers and pages until little of
it does. It attaches to a running, unpatched cluster, or launches one.

Installing it changes no setting and starts nothing. Removing it restores the
settings that it changed.

# Debian's scripts do the work. rpm's argument is the number of versions that will be installed.
%post
if [ "$1" -gt 1 ]; then set -- configure upgrade; else set -- configure ""; fi
%include %{_sourcedir}/debian/postinst

%preun
if [ "$1" -eq 0 ]; then set -- remove; else set -- upgrade; fi
%include %{_sourcedir}/debian/prerm

%postun
if [ -d /run/systemd/system ]; then systemctl daemon-reload || true; fi

%files -f %{file_list}

%changelog
* %{package_date} numasteer developers - %{package_version}-1
- Version %{package_version}.
