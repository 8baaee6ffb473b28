//! Who may do what, by the credentials that the kernel gives for the socket's peer.

use std::fs;
use std::os::unix::net::UnixStream;

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Gid, Group, Uid};

pub const READERS: &str = "numasteer";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Change,
    Read,
    Nothing,
}

#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub uid: Uid,
    pub access: Access,
}

pub fn readers_group() -> Option<Gid> {
    Group::from_name(READERS).ok().flatten().map(|group| group.gid)
}

impl Peer {
    pub fn of(stream: &UnixStream, readers: Option<Gid>) -> nix::Result<Self> {
        let credentials = getsockopt(stream, sockopt::PeerCredentials)?;
        let uid = Uid::from_raw(credentials.uid());
        let is_reader = |readers: Gid| {
            let status = || fs::read_to_string(format!("/proc/{}/status", credentials.pid()));
            credentials.gid() == readers.as_raw()
                || status().is_ok_and(|status| holds_group(&status, uid, readers))
        };
        let access = if uid.is_root() || uid == Uid::effective() {
            Access::Change
        } else if readers.is_some_and(is_reader) {
            Access::Read
        } else {
            Access::Nothing
        };
        Ok(Self { uid, access })
    }
}

/// The user is compared too, in case the peer has gone and its pid is another's by now.
fn holds_group(process_status: &str, uid: Uid, group: Gid) -> bool {
    let field = |name| {
        let line = process_status.lines().find_map(|line| line.strip_prefix(name));
        line.unwrap_or_default().split_whitespace().filter_map(|id| id.parse::<u32>().ok())
    };
    let effective_uid = field("Uid:").nth(1);
    effective_uid == Some(uid.as_raw()) && field("Groups:").any(|gid| gid == group.as_raw())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_counts_only_in_a_process_of_the_peers_user() {
        let status = "Name:\tGroups: 9\nUid:\t1000\t1000\t1000\t1000\nGroups:\t27 115 \n";
        let holds = |uid, gid| holds_group(status, Uid::from_raw(uid), Gid::from_raw(gid));
        assert!(holds(1000, 115));
        assert!(!holds(1000, 11) && !holds(1000, 9) && !holds(1001, 115));
    }
}
