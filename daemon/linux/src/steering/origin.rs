//! The container or the unit that a process runs in, by name. Whoever started it chose the name.
//! Also whether that was root.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use numasteer_model::Pid;

use super::limits::MOUNT;
use super::{container, process};

const SHORT_ID: usize = 12;

#[derive(Debug, PartialEq)]
enum Group<'a> {
    Container { id: &'a str },
    Unit(&'a str),
}

/// `None` for a process in a login session, or in our own container or unit.
pub fn name(pid: Pid) -> Option<String> {
    let [theirs, ours] =
        [pid, Pid(std::process::id())].map(|pid| process::read(pid, "cgroup").ok());
    // Rootless podman may leave a container in the cgroup of the shell that started it.
    let by_monitor = (!container::shares_our_root(pid)).then(|| podman_name(pid)).flatten();
    by_monitor.or_else(|| match group_of(theirs.as_ref()?)? {
        same if ours.as_deref().and_then(group_of).as_ref() == Some(&same) => None,
        Group::Container { id } => Some(docker_name(pid, id).unwrap_or(id[..SHORT_ID].into())),
        Group::Unit(unit) => Some(unit.into()),
    })
}

/// Whether root has set up its unit or its container. An ordinary user cannot make this true.
pub fn is_started_by_root(pid: Pid) -> bool {
    let membership = process::read(pid, "cgroup").unwrap_or_default();
    let is_in_roots_cgroup = system_cgroup(&membership).is_some_and(|(hierarchy, path)| {
        matches!(group_of(&membership), Some(Group::Container { .. }))
            || path.ends_with(".service") && has_one_user(&format!("{MOUNT}{hierarchy}{path}"))
    });
    is_in_roots_cgroup || is_in_roots_namespace(pid) == Some(true)
}

/// Its cgroup in systemd's hierarchy, unless users can make cgroups there.
fn system_cgroup(membership: &str) -> Option<(&'static str, &str)> {
    let in_v1 =
        membership.lines().find_map(|it| Some(("/systemd", it.split_once(":name=systemd:")?.1)));
    let in_v2 = || membership.lines().find_map(|it| Some(("", it.strip_prefix("0::")?)));
    in_v1.or_else(in_v2).filter(|(_, path)| !path.starts_with("/user.slice"))
}

/// True of a unit with `User=`. One that runs anybody's jobs, such as cron's, has a process of root's.
fn has_one_user(cgroup: &str) -> bool {
    let members = std::fs::read_to_string(Path::new(cgroup).join("cgroup.procs"));
    let members = members.unwrap_or_default();
    let mut users = members.lines().filter_map(|pid| process::owner(Pid(pid.parse().ok()?)).ok());
    users.next().is_some_and(|first| users.all(|user| user == first))
}

/// Whether it is in a pid namespace that a process of root's has made and still watches over.
fn is_in_roots_namespace(pid: Pid) -> Option<bool> {
    let (mut outermost, mut above) = (None, pid);
    while container::names(above).ok()?.is_nested {
        outermost = Some(above);
        above = process::stat(above).ok()?.parent;
    }
    // Any user's orphan has process 1 for a parent.
    Some(
        user_namespace_owner(outermost?)? == 0
            && above != Pid(1)
            && process::owner(above).ok()?.is_root(),
    )
}

fn user_namespace_owner(pid: Pid) -> Option<libc::uid_t> {
    /// `NS_GET_OWNER_UID` of linux/nsfs.h.
    const REQUEST: libc::Ioctl = 0xb704;
    let namespace = File::open(process::path(pid, "ns/user")).ok()?;
    let mut owner = libc::uid_t::MAX;
    // SAFETY: for this request the kernel writes one `uid_t` through the pointer.
    let result = unsafe { libc::ioctl(namespace.as_raw_fd(), REQUEST, &raw mut owner) };
    (result == 0).then_some(owner)
}

/// The innermost container on its cgroup's path, or else the innermost unit.
fn group_of(membership: &str) -> Option<Group<'_>> {
    let is_id = |word: &&str| word.len() == 64 && word.bytes().all(|it| it.is_ascii_hexdigit());
    if let Some(id) = membership.rsplit(['/', '-', '.', ':', '\n']).find(is_id) {
        return Some(Group::Container { id });
    }
    let path = membership
        .lines()
        .find_map(|it| it.strip_prefix("0::").or(it.split_once(":name=systemd:").map(|it| it.1)));
    let unit = path?
        .rsplit('/')
        .find_map(|it| it.strip_suffix(".service").or(it.strip_suffix(".scope")))?;
    let is_anyones = unit == "init"
        || ["session-", "user@", "run-", "tmux-", "vte-"].iter().any(|it| unit.starts_with(it));
    (!is_anyones).then_some(Group::Unit(unit))
}

/// From the command line of conmon, which podman puts above each container and outside it.
fn podman_name(pid: Pid) -> Option<String> {
    let mut above = std::iter::successors(Some(pid), |&pid| Some(process::stat(pid).ok()?.parent));
    let outside = above.find(|&pid| {
        container::names(pid).is_ok_and(|names| names.command == "conmon" && !names.is_nested)
    })?;
    let arguments = process::arguments(outside).ok()?;
    let option = arguments.windows(2).find(|pair| pair[0] == "-n" || pair[0] == "--name")?;
    Some(option[1].clone())
}

/// Docker mounts `/etc/hostname` from the directory in which it describes the container.
fn docker_name(pid: Pid, id: &str) -> Option<String> {
    let hostname = container::source_of(pid, Path::new("/etc/hostname"))?;
    let description = hostname.parent().filter(|dir| dir.ends_with(id))?.join("config.v2.json");
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(description).ok()?;
    let described: serde_json::Value =
        serde_json::from_reader(std::io::BufReader::new(file.take(1 << 20))).ok()?;
    Some(described["Name"].as_str()?.trim_start_matches('/').into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cgroup_that_a_user_can_make_is_roots() {
        let theirs = "0::/user.slice/user-1000.slice/user@1000.service/app.slice/pg.service\n";
        assert_eq!(system_cgroup(theirs), None);
        assert_eq!(
            system_cgroup("0::/system.slice/a.service"),
            Some(("", "/system.slice/a.service"))
        );
        assert_eq!(
            system_cgroup("1:name=systemd:/a.service\n0::/"),
            Some(("/systemd", "/a.service"))
        );
    }

    #[test]
    fn a_cgroup_names_a_container_or_a_unit_but_not_a_session() {
        let id = &"0123456789abcdef".repeat(4);
        for path in [
            "0::/machine.slice/libpod-ID.scope/container\n",
            "0::/user.slice/user-1000.slice/user@1000.service/user.slice/docker-ID.scope\n",
            "4:cpuset:/docker/ID\n1:name=systemd:/docker/ID\n",
        ] {
            assert_eq!(group_of(&path.replace("ID", id)), Some(Group::Container { id }), "{path}");
        }
        for (path, unit) in [
            (
                "0::/system.slice/system-postgresql.slice/postgresql@15-main.service",
                Some("postgresql@15-main"),
            ),
            ("2:cpu:/\n1:name=systemd:/system.slice/patroni.service\n", Some("patroni")),
            ("0::/system.slice/numasteer-engine.service/node1", Some("numasteer-engine")),
            ("0::/user.slice/user-0.slice/session-3.scope", None),
            ("0::/", None),
        ] {
            assert_eq!(group_of(path), unit.map(Group::Unit), "{path}");
        }
    }
}
