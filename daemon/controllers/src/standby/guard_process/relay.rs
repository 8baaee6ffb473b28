//! The replication connections, with the standby's acknowledgements taken out.
//!
//! PostgreSQL never counts a standby as synchronous while its flush position is invalid
//! (`SyncRepGetCandidateStandbys`), whatever `synchronous_standby_names` says.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use nix::sys::socket::{Shutdown, getsockopt, shutdown, sockopt};
use nix::unistd::Uid;
use numasteer_model::standby::Lsn;

use super::facts::Facts;
use super::messages::Orders;
use crate::threads::{self, Shared};

const LONGEST_MESSAGE: usize = 1 << 16;

pub fn start(listener: UnixListener, orders: Orders, facts: Arc<Shared<Facts>>) {
    threads::spawn("relay", move || {
        for standby in listener.incoming().flatten() {
            let peer = getsockopt(&standby, sockopt::PeerCredentials);
            if peer.is_ok_and(|peer| peer.uid() == Uid::effective().as_raw())
                && let Err(why) = join(standby, &orders, facts.clone())
            {
                log::debug!("relaying to the primary: {why}");
            }
        }
    });
}

fn join(standby: UnixStream, orders: &Orders, facts: Arc<Shared<Facts>>) -> io::Result<()> {
    let Orders { host, port, .. } = orders;
    let primary: OwnedFd = match host.strip_prefix('@') {
        Some(name) => {
            let name = format!("{name}/.s.PGSQL.{port}");
            UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?.into()
        }
        None if host.starts_with('/') => {
            UnixStream::connect(Path::new(host).join(format!(".s.PGSQL.{port}")))?.into()
        }
        None => TcpStream::connect((&**host, *port))?.into(),
    };
    // Any later run of the primary may have been restored, and its WAL must not reach this copy.
    if !orders.primary.is_alive() || facts.with(|facts| facts.report.ending.is_some()) {
        return Ok(());
    }
    facts.with(|facts| facts.refused_since = facts.refused_since.or(Some(Instant::now())));
    let ends = Arc::new((File::from(OwnedFd::from(standby)), File::from(primary)));
    let close = |ends: &(File, File)| {
        for end in [&ends.0, &ends.1] {
            let _ = shutdown(end.as_raw_fd(), Shutdown::Both);
        }
    };
    let its = ends.clone();
    threads::spawn("to standby", move || {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(length @ 1..) = (&its.1).read(&mut buffer)
            && (&its.0).write_all(&buffer[..length]).is_ok()
        {}
        close(&its);
    });
    threads::spawn("to primary", move || {
        let _ends_with_the_connection = pass_on(BufReader::new(&ends.0), &ends.1, |received| {
            facts.with(|facts| {
                facts.received = received;
                facts.heard_at = Some(Instant::now());
                facts.refused_since = None;
            });
        });
        close(&ends);
    });
    Ok(())
}

/// libpq asks for no encryption on a Unix socket, so one startup packet is followed by messages.
fn pass_on(mut from: impl Read, mut to: impl Write, heard: impl Fn(Lsn)) -> io::Result<()> {
    to.write_all(&framed(&[], &read_body(&mut from)?))?;
    loop {
        let mut kind = [0];
        from.read_exact(&mut kind)?;
        let mut body = read_body(&mut from)?;
        match (&kind, &mut body[..]) {
            // A status update: written, flushed and applied. The first stays, since a primary that
            // shuts down waits for it to reach the end of the WAL.
            (b"d", [b'r', positions @ ..]) => {
                let (written, rest) = positions.split_first_chunk_mut().ok_or_else(malformed)?;
                rest.get_mut(..16).ok_or_else(malformed)?.fill(0);
                heard(Lsn(u64::from_be_bytes(*written)));
            }
            // A slot of the standby's own would never move, with no flush position to follow.
            (b"Q", query) => body = without_slot(query).unwrap_or(body),
            _ => {}
        }
        to.write_all(&framed(&kind, &body))?;
    }
}

fn without_slot(query: &[u8]) -> Option<Vec<u8>> {
    if query.starts_with(b"CREATE_REPLICATION_SLOT ") {
        // Without the RESERVE_WAL that follows, it holds nothing.
        let kind = query.windows(9).position(|it| it == b" PHYSICAL")?;
        return Some([&query[..kind], b" PHYSICAL\0"].concat());
    }
    let rest = query.strip_prefix(b"START_REPLICATION SLOT ")?;
    Some([b"START_REPLICATION", &rest[rest.iter().position(|&byte| byte == b' ')?..]].concat())
}

fn read_body(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = (u32::from_be_bytes(length) as usize).checked_sub(4);
    let mut body = vec![0; length.filter(|&it| it <= LONGEST_MESSAGE).ok_or_else(malformed)?];
    from.read_exact(&mut body).map(|()| body)
}

fn framed(kind: &[u8], body: &[u8]) -> Vec<u8> {
    [kind, &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

fn malformed() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_primary_learns_what_was_written_and_never_what_was_flushed_or_applied() {
        let session = |query: &str, flushed: u64| {
            let positions = [7, flushed, flushed, 99].map(u64::to_be_bytes).concat();
            let update = [b"r", &positions[..], &[1]].concat();
            [framed(b"", b"start"), framed(b"Q", query.as_bytes()), framed(b"d", &update)].concat()
        };
        let (sent, mut passed) = (session("START_REPLICATION SLOT \"own\" 0/1\0", 7), Vec::new());
        let heard = std::cell::Cell::new(Lsn(0));
        pass_on(&sent[..], &mut passed, |lsn| heard.set(lsn)).unwrap_err();
        assert_eq!((passed, heard.get()), (session("START_REPLICATION 0/1\0", 0), Lsn(7)));
    }
}
