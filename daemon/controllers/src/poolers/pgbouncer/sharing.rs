//! Several PgBouncers on one port.
//!
//! A cancel request comes on a connection of its own, and only the process that has the session
//! can act on it. So the kernel is told to choose the process by the client's address alone.

use std::io;
use std::net::SocketAddr;

use nix::libc::{self, sock_filter, sock_fprog};
use nix::sys::socket::{setsockopt, sockopt};
use numasteer_linux::Context;
use numasteer_model::Pid;
use numasteer_postgres::Result;
use numasteer_postgres::account::Account;
use numasteer_postgres::sql::listeners::{self, Address};
use socket2::{Domain, Socket, Type};

/// The rule belongs to the port, and lasts for as long as any of the processes listens there.
pub fn by_client_address(member: Pid, processes: usize, account: &Account) -> Result<()> {
    for address in listeners::of(member)? {
        if let Address::Tcp(address) = address {
            // Only their own user may join the listeners.
            let attached = account.acting(|| attach(address, processes as u32))?;
            attached.doing(format_args!("sharing {address} by client address"))?;
        }
    }
    Ok(())
}

/// Joins as the last listener, whom the rule never chooses, and leaves again.
fn attach(address: SocketAddr, processes: u32) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    // Where the IP header has the last four bytes of the sender's address.
    let sender = libc::SKF_NET_OFF + if address.is_ipv6() { 20 } else { 12 };
    let mut steps = [
        (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, sender as u32),
        // Mixed, since addresses often differ by round numbers.
        (libc::BPF_ALU | libc::BPF_MUL | libc::BPF_K, 0x9E37_79B1),
        (libc::BPF_ALU | libc::BPF_RSH | libc::BPF_K, 16),
        (libc::BPF_ALU | libc::BPF_MUL | libc::BPF_K, processes),
        (libc::BPF_ALU | libc::BPF_RSH | libc::BPF_K, 16),
        (libc::BPF_RET | libc::BPF_A, 0),
    ]
    .map(|(code, k)| sock_filter { code: code as u16, jt: 0, jf: 0, k });
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    socket.bind(&address.into())?;
    socket.listen(1)?;
    Ok(setsockopt(&socket, sockopt::AttachReusePortCbpf, &program)?)
}
