//! Who is at the other end of a backend's socket, and where its packets arrive.

use std::fs;
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt};
use numasteer_model::{CpuId, Pid};

use super::pidfd::Pidfd;
use super::process;
use crate::{Context, Error, Result};

/// A backend opens its client's socket before any file, so it has one of the first numbers.
const FIRST_DESCRIPTORS: std::ops::Range<RawFd> = 3..32;
const RECENT_MILLISECONDS: u32 = 1000;

/// A socket of another process. It is not held open.
#[derive(Clone, Copy, Debug)]
pub struct Socket {
    owner: Pid,
    number: RawFd,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    /// The CPU that took in the last packet: the queue's or, under RFS, the reader's.
    pub cpu: CpuId,
    /// Those with data so far. It wraps around.
    pub packets: u32,
    pub is_recent: bool,
}

/// Those among its first descriptors.
pub fn sockets(owner: Pid) -> Result<impl Iterator<Item = Socket>> {
    // The kernel puts a socket in the network class and priority of whoever takes a copy of it.
    let classes = |pid| -> Result<Vec<String>> {
        let is_network = |line: &&str| line.split(':').nth(1).is_some_and(|it| it.contains("net_"));
        Ok(process::read(pid, "cgroup")?.lines().filter(is_network).map(String::from).collect())
    };
    if classes(owner)? != classes(Pid(std::process::id()))? {
        let why = "a look would take it out of its net_cls or net_prio cgroup";
        return Err(Error::invalid("a backend's socket", why));
    }
    let is_socket = move |number: &RawFd| {
        let target = fs::read_link(process::path(owner, &format!("fd/{number}")));
        target.is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
    };
    Ok(FIRST_DESCRIPTORS.filter(is_socket).map(move |number| Socket { owner, number }))
}

/// The process that connected to `backend`; `None` over TCP, or from a pid namespace above ours.
pub fn client_of(backend: Pid) -> Result<Option<Pid>> {
    let Some(socket) = sockets(backend)?.next() else { return Ok(None) };
    let peer = getsockopt(&socket.copy()?, sockopt::PeerCredentials).doing("asking for a peer")?;
    Ok(u32::try_from(peer.pid()).ok().filter(|&pid| pid != 0).map(Pid))
}

impl Socket {
    /// `None` unless it is a TCP connection from another address.
    pub fn arrival(self) -> Result<Option<Arrival>> {
        let socket = TcpStream::from(self.copy()?);
        let (Ok(ours), Ok(theirs)) = (socket.local_addr(), socket.peer_addr()) else {
            return Ok(None);
        };
        let is_local = ours.ip() == theirs.ip() || theirs.ip().to_canonical().is_loopback();
        Ok(arrival_at(&socket).filter(|_| !is_local))
    }

    /// It is only asked about, and closed at once.
    fn copy(self) -> Result<OwnedFd> {
        Pidfd::open(self.owner)?.copy_of(self.number)
    }
}

fn arrival_at(socket: &TcpStream) -> Option<Arrival> {
    // SAFETY: both are made of integers, and are the types of these options.
    let (cpu, info): (libc::c_int, libc::tcp_info) = unsafe {
        let cpu = option(socket, libc::SOL_SOCKET, libc::SO_INCOMING_CPU)?;
        (cpu, option(socket, libc::IPPROTO_TCP, libc::TCP_INFO)?)
    };
    Some(Arrival {
        cpu: CpuId(cpu.try_into().ok()?),
        packets: info.tcpi_data_segs_in,
        is_recent: info.tcpi_last_data_recv < RECENT_MILLISECONDS,
    })
}

/// # Safety
/// Any bytes must be a valid `T`.
unsafe fn option<T>(socket: &TcpStream, level: libc::c_int, name: libc::c_int) -> Option<T> {
    let mut length = size_of::<T>() as libc::socklen_t;
    // SAFETY: zeros are a valid `T`, and the kernel writes at most `length` bytes over them.
    unsafe {
        let mut value: T = std::mem::zeroed();
        let place = (&raw mut value).cast();
        (libc::getsockopt(socket.as_raw_fd(), level, name, place, &mut length) == 0)
            .then_some(value)
    }
}

pub(super) fn is_possible() -> bool {
    // SAFETY: it takes three integers, and with these it fails.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_getfd, -1, -1, 0) };
    Errno::result(result) != Err(Errno::ENOSYS)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;
    use std::os::unix::net::UnixStream;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_packet_is_counted_on_its_cpu_and_a_local_client_is_not_another_host() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut served, _) = listener.accept().unwrap();
        let cpu = nix::sched::sched_getcpu().unwrap();
        let mut only = nix::sched::CpuSet::new();
        only.set(cpu).unwrap();
        nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &only).unwrap();
        client.write_all(b"x").and_then(|()| served.read_exact(&mut [0])).unwrap();
        let arrival = arrival_at(&served).unwrap();
        assert_eq!((arrival.cpu, arrival.packets), (CpuId(cpu as u32), 1));
        let socket = Socket { owner: Pid(std::process::id()), number: served.as_raw_fd() };
        assert_eq!(socket.arrival().unwrap(), None);
    }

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
