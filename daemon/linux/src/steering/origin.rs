//! The container or the unit that a process runs in, by name. Whoever started it chose the name.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use numasteer_model::Pid;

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
