//! Where a process listens, by the kernel's account.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bstr::ByteSlice;
use numasteer_linux::Context;
use numasteer_linux::steering::{container, process};
use numasteer_model::Pid;

use crate::Result;

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    /// The socket itself. An abstract name starts with `@`.
    Socket(PathBuf),
    Tcp(SocketAddr),
}

/// Otherwise its TCP ports and abstract names are somebody else's here.
pub fn shares_our_network(pid: Pid) -> bool {
    container::is_same_file(process::path(pid, "ns/net"), "/proc/self/ns/net")
}

/// As the process names them: its Unix sockets, then its TCP ones, each in the order it made them.
pub fn of(pid: Pid) -> Result<Vec<Address>> {
    let dir = process::path(pid, "fd");
    let inode = |entry: fs::DirEntry| {
        let target = fs::read_link(entry.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    let own: Vec<u64> = fs::read_dir(&dir).at(&dir)?.flatten().filter_map(inode).collect();
    let lines = |table: &str| {
        let file = File::open(process::path(pid, table)).into_iter();
        file.flat_map(|file| BufReader::new(file).split(b'\n').skip(1).map_while(|line| line.ok()))
    };
    let unix = lines("net/unix").filter_map(|line| unix_listener(&line));
    // Listeners come first, and a busy host has a great many connections after them.
    let tcp = ["net/tcp", "net/tcp6"].map(|it| lines(it).map_while(|line| tcp_listener(&line)));
    let mut found: Vec<(u64, Address)> = unix.chain(tcp.into_iter().flatten()).collect();
    let place = |inode: &u64| own.iter().position(|own| own == inode);
    found.retain(|(inode, _)| place(inode).is_some());
    found.sort_by_key(|(inode, address)| (matches!(address, Address::Tcp(_)), place(inode)));
    Ok(found.into_iter().map(|(_, address)| address).collect())
}

fn unix_listener(line: &[u8]) -> Option<(u64, Address)> {
    const LISTENING: &[u8] = b"00010000";
    let fields: Vec<&[u8]> = line.splitn_str(7, " ").collect();
    let [_, _, _, LISTENING, _, _, rest] = fields[..] else { return None };
    let (inode, path) = rest.trim_ascii_start().split_once_str(" ")?;
    Some((inode.to_str().ok()?.parse().ok()?, Address::Socket(OsStr::from_bytes(path).into())))
}

fn tcp_listener(line: &[u8]) -> Option<(u64, Address)> {
    const LISTENING: &str = "0A";
    let fields: Vec<&str> = line.to_str().ok()?.split_whitespace().collect();
    let [_, local, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    let (host, port) = local.split_once(':')?;
    let mut bytes = Vec::new();
    for word in host.as_bytes().chunks(8) {
        bytes.extend(u32::from_str_radix(word.to_str().ok()?, 16).ok()?.to_ne_bytes());
    }
    let host = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(four) => IpAddr::from(four),
        Err(_) => <[u8; 16]>::try_from(bytes).ok()?.into(),
    };
    Some((inode.parse().ok()?, Address::Tcp((host, u16::from_str_radix(port, 16).ok()?).into())))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn our_own_listeners_are_found_whatever_their_names() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join(OsStr::from_bytes(b"a b\xe9"));
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let _unix = UnixListener::bind(&path).unwrap();
        let found = of(Pid(std::process::id())).unwrap();
        let place = |wanted: Address| found.iter().position(|it| *it == wanted).unwrap();
        assert!(place(Address::Socket(path)) < place(Address::Tcp(tcp.local_addr().unwrap())));
    }
}
