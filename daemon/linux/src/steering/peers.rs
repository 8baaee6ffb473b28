//! Who is at the other end of a backend's Unix socket.

use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt};
use numasteer_model::Pid;

use super::process;
use crate::{Context, Result};

/// A backend opens its client's socket before any file, so it has one of the first numbers.
const FIRST_DESCRIPTORS: std::ops::Range<RawFd> = 3..32;

/// The process that connected to `backend`; `None` over TCP, or from a pid namespace above ours.
pub fn client_of(backend: Pid) -> Result<Option<Pid>> {
    let is_socket = |number: &RawFd| {
        let target = fs::read_link(process::path(backend, &format!("fd/{number}")));
        target.is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
    };
    let Some(number) = FIRST_DESCRIPTORS.into_iter().find(is_socket) else { return Ok(None) };
    // SAFETY: it takes two integers.
    let process = owned(unsafe { libc::syscall(libc::SYS_pidfd_open, backend.0, 0) })?;
    // SAFETY: it takes three integers. The copy is only asked for its peer, and closed at once.
    let socket = unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), number, 0) };
    let peer = getsockopt(&owned(socket)?, sockopt::PeerCredentials).doing("asking for a peer")?;
    Ok(u32::try_from(peer.pid()).ok().filter(|&pid| pid != 0).map(Pid))
}

pub(super) fn is_possible() -> bool {
    // SAFETY: it takes three integers, and with these it fails.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_getfd, -1, -1, 0) };
    Errno::result(result) != Err(Errno::ENOSYS)
}

fn owned(result: libc::c_long) -> Result<OwnedFd> {
    let number = Errno::result(result).doing("looking at a backend's socket (pidfd_getfd)")?;
    // SAFETY: the kernel has just opened it for us, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(number as RawFd) })
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::process::Command;

    use super::*;

    #[test]
    fn the_peer_of_a_unix_socket_is_found_and_a_process_without_one_has_none() {
        let (_ours, theirs) = UnixStream::pair().unwrap();
        let mut served = Command::new("sh");
        served.args(["-c", "exec sleep 60 7<&0 </dev/null"]).stdin(OwnedFd::from(theirs));
        let mut children =
            [served.spawn().unwrap(), Command::new("sleep").arg("60").spawn().unwrap()];
        while !process::path(Pid(children[0].id()), "fd/7").is_symlink() {
            std::thread::yield_now();
        }
        let found = children.each_ref().map(|child| client_of(Pid(child.id())).unwrap());
        children.iter_mut().for_each(|it| drop(it.kill().and_then(|()| it.wait())));
        assert_eq!(found, [Some(Pid(std::process::id())), None]);
    }
}
