//! Finding an address and a database that let us in.
//!
//! Each refusal is a line in the server's log, so the way that worked is remembered, and a search
//! that found none is not repeated at once.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use nix::fcntl::OFlag;
use nix::sys::socket::{getsockopt, sockopt};
use numasteer_linux::Context;
use numasteer_linux::steering::container;
use numasteer_linux::steering::process::{self, Process};
use numasteer_model::Pid;
use postgres::error::SqlState;
use postgres::{Client, Config};
use socket2::{SockAddr, Socket, Type};

use super::endpoint::{APPLICATION, Endpoint};
use super::listeners::{self, Address};
use super::pgpass;
use super::quiet;
use super::relay::{PATIENCE, Relay};
use super::settings::{self, Purpose};
use crate::account::Account;
use crate::{Error, Result, discover};

const BETWEEN_VAIN_SEARCHES: Duration = Duration::from_secs(60);
/// A role may be granted more, or a server replaced.
const QUIET_OPTIONS_LAST: Duration = Duration::from_secs(600);
const MOST_DATABASES: usize = 6;
const MOST_REMEMBERED: usize = 1024;

static MEMORY: Mutex<BTreeMap<(PathBuf, u16, String), Memory>> = Mutex::new(BTreeMap::new());

pub struct Session {
    pub client: Client,
    pub address: Address,
    /// The postmaster, unless it is hidden from us.
    pub server: Option<Pid>,
}

#[derive(Clone, Default)]
struct Memory {
    worked: Option<LoginRoute>,
    searched_in_vain: Option<Instant>,
    /// The options that keep this role out of the log, and when they were found.
    quiet: Option<(String, Instant)>,
}

#[derive(Clone, PartialEq)]
struct LoginRoute {
    address: Address,
    /// Whose listener it is, where the kernel named the address.
    server: Option<Process>,
    database: Vec<u8>,
}

/// With no `database`, any will do.
pub fn open(endpoint: &Endpoint, database: Option<&[u8]>, purpose: Purpose) -> Result<Session> {
    let key = (endpoint.socket_dir.clone(), endpoint.port, endpoint.role.clone());
    let memories = || MEMORY.lock().unwrap_or_else(PoisonError::into_inner);
    let mut memory = memories().get(&key).cloned().unwrap_or_default();
    if database.is_some() {
        // One database that is closed to us says nothing about the others.
        memory.searched_in_vain = None;
        return search(endpoint, database, purpose, &mut memory);
    }
    let outcome = search(endpoint, None, purpose, &mut memory);
    let mut memories = memories();
    if memories.len() >= MOST_REMEMBERED {
        memories.clear();
    }
    memories.insert(key, memory);
    outcome
}

fn search(
    endpoint: &Endpoint,
    database: Option<&[u8]>,
    purpose: Purpose,
    memory: &mut Memory,
) -> Result<Session> {
    let named = endpoint.named_process().is_none().then(|| LoginRoute {
        address: Address::Socket(endpoint.socket_dir.join(socket_name(endpoint))),
        server: None,
        database: b"postgres".into(),
    });
    let remembered = memory.worked.clone().filter(|way| way.server.is_none_or(|it| it.is_alive()));
    let mut first = remembered.or(named.clone());
    if let (Some(way), Some(database)) = (&mut first, database) {
        way.database = database.into();
    }
    let rested = memory.searched_in_vain.is_none_or(|at| at.elapsed() > BETWEEN_VAIN_SEARCHES);
    let others = std::iter::once_with(|| {
        let mut ways = all_ways(endpoint, named, database);
        ways.truncate(if rested { usize::MAX } else { usize::from(first.is_none()) });
        ways.retain(|way| {
            first
                .as_ref()
                .is_none_or(|it| (&it.address, &it.database) != (&way.address, &way.database))
        });
        ways
    });

    let mut failure = None;
    for way in first.clone().into_iter().chain(others.flatten()) {
        let error = match way.log_in(endpoint, purpose, &mut memory.quiet) {
            Ok(session) => {
                (memory.worked, memory.searched_in_vain) = (Some(way), None);
                return Ok(session);
            }
            Err(error) => error,
        };
        if holds_everywhere(&error, database.is_some()) {
            return Err(error);
        }
        if rested && matches!(error, Error::Sql(_)) {
            memory.searched_in_vain = Some(Instant::now());
        }
        failure = failure.filter(|earlier| !says_little(earlier)).or(Some(error));
    }
    Err(failure.unwrap_or_else(|| {
        Error::Refused("the server has no socket or port that this host can reach".into())
    }))
}

/// The server is full, frozen, or on its way up or down; or the one database is gone.
fn holds_everywhere(error: &Error, only_one_database: bool) -> bool {
    let Some(code) = error.sql_state() else { return false };
    [SqlState::CANNOT_CONNECT_NOW, SqlState::CONNECTION_FAILURE, SqlState::ADMIN_SHUTDOWN]
        .contains(code)
        || *code == SqlState::TOO_MANY_CONNECTIONS && !error.to_string().contains("for database")
        || *code == SqlState::INVALID_CATALOG_NAME && only_one_database
}

fn says_little(error: &Error) -> bool {
    !matches!(error, Error::Sql(_)) || error.sql_state() == Some(&SqlState::INVALID_CATALOG_NAME)
}

fn socket_name(endpoint: &Endpoint) -> String {
    format!(".s.PGSQL.{}", endpoint.port)
}

fn all_ways(
    endpoint: &Endpoint,
    named: Option<LoginRoute>,
    database: Option<&[u8]>,
) -> Vec<LoginRoute> {
    let is_meant = |server: &discover::Postmaster| {
        server.port == endpoint.port && server.endpoint().socket_dir == endpoint.socket_dir
    };
    let server = match endpoint.named_process() {
        Some(pid) => Process::find(pid).ok(),
        None => discover::running_clusters().into_iter().find(is_meant).map(|it| it.process),
    };
    let mut addresses: Vec<_> = named.map(|way| (way.address, None)).into_iter().collect();
    for address in server.map(|server| reachable(server.pid, endpoint)).unwrap_or_default() {
        if addresses.iter().all(|(known, _)| *known != address) {
            addresses.push((address, server));
        }
    }
    let databases =
        database.map_or_else(|| likely_databases(endpoint, server), |it| vec![it.into()]);
    let ways_to = |database: Vec<u8>| {
        let way =
            move |(address, server)| LoginRoute { address, server, database: database.clone() };
        addresses.clone().into_iter().map(way)
    };
    databases.into_iter().flat_map(ways_to).collect()
}

/// The server's listeners, as we would name them.
fn reachable(server: Pid, endpoint: &Endpoint) -> Vec<Address> {
    let same_network = listeners::shares_our_network(server);
    let ours = |address| match address {
        Address::Socket(path) if !path.ends_with(socket_name(endpoint)) => None,
        Address::Socket(path) if is_abstract(&path) => {
            same_network.then_some(Address::Socket(path))
        }
        Address::Socket(path) => {
            let theirs = fs::read_link(process::path(server, "cwd")).ok()?.join(path);
            container::reach(server, &theirs).ok().map(Address::Socket)
        }
        Address::Tcp(mut address) => {
            match address.ip() {
                IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
                IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
                _ => {}
            }
            (same_network && address.port() == endpoint.port).then_some(Address::Tcp(address))
        }
    };
    listeners::of(server).unwrap_or_default().into_iter().filter_map(ours).collect()
}

/// The usual ones, and then those that the server's clients are in.
fn likely_databases(endpoint: &Endpoint, server: Option<Process>) -> Vec<Vec<u8>> {
    let usual = ["postgres", "template1", &endpoint.role].map(Vec::from);
    let backends = server.and_then(|server| process::children(server.pid).ok()).unwrap_or_default();
    let in_use = backends.into_iter().filter_map(|pid| {
        database_in_title(&fs::read(process::path(pid, "cmdline")).ok()?).map(Vec::from)
    });
    let mut databases = Vec::new();
    for name in usual.into_iter().chain(in_use) {
        if databases.len() < MOST_DATABASES && !databases.contains(&name) {
            databases.push(name);
        }
    }
    databases
}

/// The word before the client's address. It is only a guess: a name may hold a space.
fn database_in_title(title: &[u8]) -> Option<&[u8]> {
    let words: Vec<&[u8]> = title.split_str(" ").collect();
    let is_address = |word: &[u8]| word == b"[local]" || word.ends_with(b")");
    words.windows(2).find(|pair| is_address(pair[1])).map(|pair| pair[0])
}

fn major_of(server: Option<Pid>) -> Option<u32> {
    discover::cluster_version(&process::path(server?, "cwd")).ok()
}

fn is_abstract(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(b"@")
}

impl LoginRoute {
    fn log_in(
        &self,
        endpoint: &Endpoint,
        purpose: Purpose,
        quiet: &mut Option<(String, Instant)>,
    ) -> Result<Session> {
        if !purpose.is_quiet() {
            return self.log_in_any_encoding(endpoint, purpose, "");
        }
        let options = quiet.as_ref().map_or("", |(options, _)| options);
        let is_lost_right = |error: &Error| {
            !options.is_empty() && error.sql_state() == Some(&SqlState::INSUFFICIENT_PRIVILEGE)
        };
        let mut session = match self.log_in_any_encoding(endpoint, purpose, options) {
            Err(error) if is_lost_right(&error) => {
                *quiet = None;
                self.log_in_any_encoding(endpoint, purpose, "")?
            }
            outcome => outcome?,
        };
        if quiet.as_ref().is_none_or(|(_, found)| found.elapsed() > QUIET_OPTIONS_LAST) {
            let options = quiet::options(&mut session.client, major_of(session.server))?;
            *quiet = Some((options, Instant::now()));
        }
        Ok(session)
    }

    fn log_in_any_encoding(
        &self,
        endpoint: &Endpoint,
        purpose: Purpose,
        options: &str,
    ) -> Result<Session> {
        match self.log_in_with(endpoint, purpose, options, "UTF8") {
            // MULE_INTERNAL has no conversion to UTF-8.
            Err(error) if error.sql_state() == Some(&SqlState::FEATURE_NOT_SUPPORTED) => {
                self.log_in_with(endpoint, purpose, options, "SQL_ASCII")
            }
            outcome => outcome,
        }
    }

    fn log_in_with(
        &self,
        endpoint: &Endpoint,
        purpose: Purpose,
        options: &str,
        encoding: &str,
    ) -> Result<Session> {
        if self.database.contains(&0) || endpoint.role.contains('\0') {
            return Err(Error::Refused("a name cannot hold a NUL".into()));
        }
        let (socket, server) = self.connect(&endpoint.account)?;
        let mut config = Config::new();
        config.user(&endpoint.role);
        if let Some(password) = self.password(endpoint, server) {
            config.password(password);
        }
        let (way, account) = (self.clone(), endpoint.account.clone());
        let relay = Relay {
            server: socket,
            reconnect: Box::new(move || Ok(way.connect(&account)?.0)),
            parameters: vec![
                ("user", endpoint.role.clone().into()),
                ("database", self.database.clone()),
                ("client_encoding", encoding.into()),
                ("application_name", APPLICATION.into()),
                ("options", (settings::options(purpose, major_of(server)) + options).into()),
            ],
            is_brief: purpose == Purpose::Question,
        };
        Ok(Session { client: relay.log_in(config)?, address: self.address.clone(), server })
    }

    /// The connection, and who is at its other end.
    fn connect(&self, account: &Account) -> Result<(Socket, Option<Pid>)> {
        let expected = self.server.map(|server| server.pid);
        let path = match &self.address {
            Address::Socket(path) => path,
            Address::Tcp(address) => {
                let socket = account.acting(|| dial(&(*address).into()))?;
                let socket =
                    socket.and_then(|socket| socket.set_tcp_nodelay(true).map(|()| socket));
                return Ok((socket.doing(format_args!("connecting to {address}"))?, expected));
            }
        };
        let connected = if is_abstract(path) {
            let name = [b"\0", &path.as_os_str().as_bytes()[1..]].concat();
            account.acting(|| dial(&SockAddr::unix(std::ffi::OsStr::from_bytes(&name))?))?
        } else {
            // Through a descriptor, since a socket's address has room for only 107 bytes.
            let open = || File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(path);
            let file = if expected.is_some() { open() } else { account.acting(open)? }.at(path)?;
            account
                .acting(|| dial(&SockAddr::unix(format!("/proc/self/fd/{}", file.as_raw_fd()))?))?
        };
        let socket = connected.at(path)?;
        let peer = getsockopt(&socket, sockopt::PeerCredentials).at(path)?;
        let listener = Some(Pid(peer.pid() as u32)).filter(|pid| pid.0 != 0);
        // Anyone can take an abstract name, and a container can swap its socket for a link.
        let is_stranger = match expected {
            Some(_) => listener != expected,
            None => is_abstract(path) && peer.uid() != account.uid.as_raw(),
        };
        if is_stranger {
            return Err(Error::Refused(format!("another program listens at {}", path.display())));
        }
        Ok((socket, listener))
    }

    /// From the owner's home as the server sees it, so that a container gets no secret of the host.
    fn password(&self, endpoint: &Endpoint, server: Option<Pid>) -> Option<Vec<u8>> {
        let file = container::open_file(server?, &endpoint.account.home.join(".pgpass")).ok()?;
        let host = match &self.address {
            Address::Socket(path) => path.parent()?.as_os_str().as_bytes().to_vec(),
            Address::Tcp(address) => address.ip().to_string().into(),
        };
        let login = pgpass::Login {
            hosts: &[&host, b"localhost"],
            port: endpoint.port,
            database: &self.database,
            role: &endpoint.role,
        };
        pgpass::password(file, &endpoint.account, &login)
    }
}

fn dial(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    // It also bounds the wait for a listener whose queue is full.
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.connect(address)?;
    socket.set_write_timeout(None)?;
    Ok(socket)
}
