//! PgBouncer's console. The SQL driver cannot put a time limit on a reply, and a pooler that
//! hangs must not keep new rules from the others, so this speaks the little protocol it needs.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use numasteer_linux::Context;
use numasteer_model::Pid;
use numasteer_postgres::Result;
use numasteer_postgres::account::Account;

const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_MESSAGE: usize = 64 * 1024;
const PROTOCOL_3: &[u8] = &[0, 3, 0, 0];

pub struct Console(BufReader<UnixStream>);

impl Console {
    /// PgBouncer lets its own system user in without a password.
    pub fn open(socket: &Path, account: &Account, pooler: Pid) -> Result<Self> {
        let log_in = |stream: UnixStream| {
            if socket::getsockopt(&stream, sockopt::PeerCredentials)?.pid() as u32 != pooler.0 {
                return Err(io::Error::other("another program listens here"));
            }
            let mut console = Self(BufReader::new(stream));
            let startup = [PROTOCOL_3, b"user\0pgbouncer\0database\0pgbouncer\0\0"].concat();
            console.exchange(b"", &startup)?;
            Ok(console)
        };
        Ok(account.acting(|| connect(socket))?.and_then(log_in).at(socket)?)
    }

    /// The backends behind its server connections.
    pub fn backends(&mut self) -> io::Result<Vec<Pid>> {
        let pids = self.show("SERVERS", ["remote_pid"])?.into_iter().map(|[pid]| Pid(pid as u32));
        Ok(pids.filter(|pid| pid.0 != 0).collect())
    }

    /// Each row's numbers in these columns. The console's own row is left out.
    pub fn show<const N: usize>(
        &mut self,
        table: &str,
        columns: [&str; N],
    ) -> io::Result<Vec<[u64; N]>> {
        let reply = self.exchange(b"Q", format!("SHOW {table}\0").as_bytes())?;
        let of_kind = |wanted| reply.iter().filter(move |(kind, _)| *kind == wanted);
        let place = |name: &str| {
            let place = of_kind(b'T')
                .find_map(|(_, description)| column_named(description, name.as_bytes()));
            place.ok_or_else(|| io::Error::other(format!("SHOW {table} has no {name}")))
        };
        let (database, places) =
            (place("database")?, columns.into_iter().map(place).collect::<io::Result<Vec<_>>>()?);
        let read = |(_, row): &(u8, Vec<u8>)| {
            let number = |at: usize| str::from_utf8(cell(row, places[at])?).ok()?.parse().ok();
            let numbers: Vec<u64> = (0..N).map(number).collect::<Option<_>>()?;
            cell(row, database).filter(|name| *name != b"pgbouncer")?;
            numbers.try_into().ok()
        };
        Ok(of_kind(b'D').filter_map(read).collect())
    }

    /// Each server connection is closed once its transaction is over.
    pub fn reconnect(&mut self) -> io::Result<()> {
        self.exchange(b"Q", b"RECONNECT\0").map(drop)
    }

    /// Holds until it next reads its settings file.
    pub fn set(&mut self, name: &str, value: u32) -> io::Result<()> {
        self.exchange(b"Q", format!("SET {name} = {value}\0").as_bytes()).map(drop)
    }

    /// Sends one message, and returns those that come before ReadyForQuery.
    fn exchange(&mut self, kind: &[u8], body: &[u8]) -> io::Result<Vec<(u8, Vec<u8>)>> {
        let length = (body.len() as u32 + 4).to_be_bytes();
        self.0.get_mut().write_all(&[kind, &length, body].concat())?;
        let mut reply = Vec::new();
        loop {
            let mut head = [0; 5];
            self.0.read_exact(&mut head)?;
            let [kind, length @ ..] = head;
            let length = (u32::from_be_bytes(length) as usize).saturating_sub(4);
            if length > LONGEST_MESSAGE || reply.len() > 1 << 18 {
                return Err(io::Error::other("the console's reply is too long"));
            }
            let mut body = vec![0; length];
            self.0.read_exact(&mut body)?;
            match kind {
                b'Z' => return Ok(reply),
                b'E' => {
                    return Err(io::Error::other(
                        String::from_utf8_lossy(&body).replace('\0', " "),
                    ));
                }
                _ => reply.push((kind, body)),
            }
        }
    }
}

/// The limits are set first, since connecting blocks too once the listener's queue is full.
fn connect(path: &Path) -> io::Result<UnixStream> {
    let socket =
        socket::socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let stream = UnixStream::from(socket);
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let address = match path.as_os_str().as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => UnixAddr::new_abstract(name)?,
        None => UnixAddr::new(path)?,
    };
    socket::connect(stream.as_raw_fd(), &address)?;
    Ok(stream)
}

/// A RowDescription is a count, then for each column its name, a NUL and 18 bytes.
fn column_named(description: &[u8], name: &[u8]) -> Option<usize> {
    let mut rest = description.get(2..)?;
    let mut names = std::iter::from_fn(|| {
        let (name, after) = rest.split_at(rest.iter().position(|&byte| byte == 0)?);
        rest = after.get(19..)?;
        Some(name)
    });
    names.position(|found| found == name)
}

/// A DataRow is a count, then for each cell its length (-1 for NULL) and its bytes.
fn cell(row: &[u8], column: usize) -> Option<&[u8]> {
    let mut rest = row.get(2..)?;
    let mut cells = std::iter::from_fn(|| {
        let (length, after) = rest.split_first_chunk()?;
        let (cell, after) = after.split_at_checked(i32::from_be_bytes(*length).max(0) as usize)?;
        rest = after;
        Some(cell)
    });
    cells.nth(column)
}
