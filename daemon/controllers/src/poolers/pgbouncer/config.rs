//! PgBouncer's settings file.

use std::path::{Path as FilePath, PathBuf};

use numasteer_model::policy::PoolerPolicy;
use numasteer_model::poolers::limits::IDLE_TIMEOUT;
use numasteer_postgres::sql::Endpoint;
use numasteer_postgres::{Error, Result};

use super::admission::{Admission, Path};
use super::facts::Facts;
use super::files::{HBA, USERS};
use super::sizing::Room;

const BACKENDS_PER_CORE: u32 = 3;
const FEWEST_BACKENDS: u32 = 4;
/// PgBouncer has one thread, which keeps about this many cores busy with short queries.
const CORES_PER_PROCESS: usize = 16;
pub const MOST_PROCESSES: usize = 8;
/// Followed by their number, in the file of one of several processes.
pub const ONE_OF: &str = "; Processes on this port: ";
const DEFAULT_MAX_CLIENTS: u32 = 10_000;

/// What `DISCARD ALL` does, but it keeps the plans of functions and foreign keys. PgBouncer would
/// hand on a backend whose reset has failed, as by a client's `statement_timeout`, so an error
/// ends the backend.
const RESET: &str = "SET exit_on_error = on; CLOSE ALL; RESET SESSION AUTHORIZATION; RESET ROLE; \
    DEALLOCATE ALL; UNLISTEN *; SELECT pg_catalog.pg_advisory_unlock_all(); DISCARD TEMP; \
    DISCARD SEQUENCES; RESET ALL";

/// What the poolers of all nodes have in common.
pub struct Common<'a> {
    pub facts: &'a Facts,
    pub admission: &'a Admission,
    pub engine: &'a Endpoint,
    pub policy: &'a PoolerPolicy,
    pub dir: &'a FilePath,
    /// [`Stamp::login_digest`](super::facts::Stamp::login_digest).
    pub login_digest: &'a str,
    pub keeps_prepared_statements: bool,
    /// Whether the certificate or key on disk is newer than the one that the server uses.
    pub is_certificate_ahead: bool,
    pub poolers: usize,
}

/// One process's place in its node's pooler.
#[derive(Clone, Copy)]
pub struct Seat {
    pub port: u16,
    pub cores: usize,
    pub index: usize,
    pub processes: usize,
    /// Whether it runs, and goes on running.
    pub is_running: bool,
}

/// The file is `fixed` and then `reloadable`.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// What PgBouncer reads only as it starts.
    pub fixed: String,
    pub reloadable: String,
    /// `None` where the policy gives the size.
    pub room: Option<Room>,
}

type Settings = Vec<(&'static str, String)>;

impl Common<'_> {
    /// How many a node should have. Only TCP clients can be shared out.
    pub fn processes(&self, cores: usize) -> usize {
        let backends = self.policy.pool_size.unwrap_or(self.backends(cores, 1));
        let wanted = cores.div_ceil(CORES_PER_PROCESS).min((backends / FEWEST_BACKENDS) as usize);
        if self.facts.listen_addresses().count() == 0 { 1 } else { wanted.clamp(1, MOST_PROCESSES) }
    }

    /// Where a process that cannot have a socket beside the engine's has its console.
    pub fn private_socket_dir(&self, index: usize) -> Option<PathBuf> {
        let is_private = index > 0 || self.engine.named_process().is_some();
        is_private.then(|| self.dir.join(format!("socket{}", index + 1)))
    }

    pub fn config(&self, seat: Seat) -> Result<Config> {
        let mut fixed = format!(
            "; Written by numasteer for user {}; edits are overwritten.\n[pgbouncer]\n{}",
            self.engine.account.uid,
            lines(self.listening(seat))?
        );
        if seat.processes > 1 {
            fixed += &format!("{ONE_OF}{}\nso_reuseport = 1\n", seat.processes);
        }
        let settings = [self.pooling(seat), self.authentication(), self.client_tls(seat)?].concat();
        let entries = self.admission.paths.iter().map(|(key, path)| (key, self.target(*path)));
        let reloadable = format!("\n{}\n[databases]\n{}", lines(settings)?, lines(entries)?);
        let processes = seat.processes as u32;
        let room = Room {
            starting_size: self.backends(seat.cores, processes),
            share: self.share(processes),
        };
        Ok(Config { fixed, reloadable, room: self.policy.pool_size.is_none().then_some(room) })
    }

    fn listening(&self, Seat { port, index, .. }: Seat) -> Settings {
        let socket_dir = self.private_socket_dir(index).unwrap_or(self.engine.socket_dir.clone());
        vec![
            ("listen_addr", self.facts.listen_addresses().collect::<Vec<_>>().join(",")),
            ("listen_port", port.to_string()),
            ("listen_backlog", "4096".into()),
            ("unix_socket_dir", socket_dir.display().to_string()),
            ("unix_socket_mode", self.facts.setting("unix_socket_permissions").into()),
            ("unix_socket_group", self.facts.setting("unix_socket_group").into()),
        ]
    }

    fn pooling(&self, Seat { cores, processes, .. }: Seat) -> Settings {
        let by_cores = self.backends(cores, processes as u32);
        let size = self.policy.pool_size.map_or(by_cores, |size| (size / processes as u32).max(1));
        let mut settings = vec![
            ("pool_mode", "transaction".into()),
            ("default_pool_size", size.to_string()),
            // Under a limit for the database, one role's queries could take all of it.
            ("max_db_connections", "0".into()),
            ("server_reset_query", RESET.into()),
            ("server_reset_query_always", u8::from(!self.policy.keep_session_state).to_string()),
            ("max_client_conn", self.policy.max_clients.unwrap_or(DEFAULT_MAX_CLIENTS).to_string()),
            // The engine checks each role again this often.
            ("server_lifetime", "300".into()),
            ("server_idle_timeout", IDLE_TIMEOUT.as_secs().to_string()),
            ("server_login_retry", "1".into()),
            // JDBC sends it with every connection.
            ("ignore_startup_parameters", "extra_float_digits".into()),
        ];
        if self.keeps_prepared_statements {
            settings.push(("max_prepared_statements", "200".into()));
        }
        settings
    }

    /// For each process. One alone can keep every core busy, since all clients may be on one host.
    fn backends(&self, cores: usize, processes: u32) -> u32 {
        (BACKENDS_PER_CORE * cores as u32 / processes)
            .max(cores as u32)
            .max(FEWEST_BACKENDS)
            .min(self.share(processes))
            .max(1)
    }

    /// The poolers together take half of the server's connections.
    fn share(&self, processes: u32) -> u32 {
        let slots: u32 = self.facts.setting("max_connections").parse().unwrap_or(u32::MAX);
        slots / 2 / self.poolers.max(1) as u32 / processes
    }

    fn authentication(&self) -> Settings {
        let secure = |path: &Path| matches!(path, Path::Tcp { tls: true, .. });
        let server_tls =
            if self.admission.paths.values().any(secure) { "require" } else { "disable" };
        // The engine's log shows only the pooler, so an audit trail has to continue here.
        let audited = !matches!(self.facts.setting("log_connections"), "" | "off");
        vec![
            ("auth_type", "hba".into()),
            ("auth_hba_file", self.dir.join(HBA).display().to_string()),
            ("auth_file", self.dir.join(USERS).display().to_string()),
            ("server_tls_sslmode", server_tls.into()),
            ("log_connections", u8::from(audited).to_string()),
            ("log_disconnections", u8::from(audited).to_string()),
            ("log_stats", "0".into()),
        ]
    }

    fn client_tls(&self, seat: Seat) -> Result<Settings> {
        let setting = |name| self.facts.setting(name);
        if !self.facts.has_tls() {
            return Ok(vec![("client_tls_sslmode", "disable".into())]);
        }
        if !setting("ssl_passphrase_command").is_empty() {
            let why = "PgBouncer cannot read a TLS key that needs ssl_passphrase_command";
            return Err(Error::Refused(why.into()));
        }
        // The names sort in the order of the versions, and an empty limit is no limit.
        let (oldest, newest) =
            (setting("ssl_min_protocol_version"), setting("ssl_max_protocol_version"));
        let allowed = |name: &&str| *name >= oldest && (newest.is_empty() || *name <= newest);
        let protocols: Vec<&str> = ["TLSv1.2", "TLSv1.3"].into_iter().filter(allowed).collect();
        if protocols.is_empty() {
            return Err(Error::Refused("the server allows neither TLS 1.2 nor 1.3".into()));
        }
        let file = |name| self.facts.file(name);
        // PgBouncer reads the files at each of its own reloads, and keeps what it has if it cannot.
        let key = match self.is_certificate_ahead && seat.is_running {
            true => self.dir.join("unchanged-until-the-server-reloads"),
            false => file("ssl_key_file"),
        };
        // With no authority named, PgBouncer wants the system's, and fails where there is none.
        let has_own = !setting("ssl_ca_file").is_empty();
        let authority = file(if has_own { "ssl_ca_file" } else { "ssl_cert_file" });
        Ok(vec![
            ("client_tls_sslmode", "allow".into()),
            ("client_tls_ca_file", authority.display().to_string()),
            ("server_tls_ca_file", authority.display().to_string()),
            ("client_tls_cert_file", file("ssl_cert_file").display().to_string()),
            ("client_tls_key_file", key.display().to_string()),
            ("client_tls_protocols", protocols.join(",").to_lowercase()),
            ("client_tls_ciphers", setting("ssl_ciphers").into()),
        ])
    }

    /// The query is only a comment. When it changes, PgBouncer replaces its backends and forgets
    /// the settings that it tells new clients.
    fn target(&self, path: Path) -> String {
        let host = match path {
            Path::Socket => self.engine.socket_dir.display().to_string(),
            Path::Tcp { address, .. } => address.to_string(),
        };
        let (host, port) = (host.replace('\'', "''"), self.engine.port);
        format!("host='{host}' port={port} connect_query='-- defaults {}'", self.login_digest)
    }
}

/// The format has no escapes: a value runs to the end of its line.
fn lines<K: std::fmt::Display>(settings: impl IntoIterator<Item = (K, String)>) -> Result<String> {
    let line = |(key, value): (K, String)| {
        if value.contains(char::is_control) || value.trim() != value {
            return Err(Error::Refused(format!("PgBouncer cannot be given {value:?} as {key}")));
        }
        Ok(format!("{key} = {value}\n"))
    };
    settings.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use numasteer_postgres::account::Account;

    use super::*;

    fn config(settings: &[(&str, &str)], cores: usize) -> Result<String> {
        let settings = settings.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let facts = Facts { settings, ..Facts::default() };
        let account = Account::current()?;
        let common = Common {
            admission: &Admission::plan(&[], &facts, "postgres", true),
            facts: &facts,
            engine: &Endpoint { socket_dir: "/run/pg".into(), port: 1, role: "r".into(), account },
            policy: &PoolerPolicy { port: 2, ..PoolerPolicy::default() },
            dir: FilePath::new("/state"),
            login_digest: "0",
            keeps_prepared_statements: false,
            is_certificate_ahead: false,
            poolers: 4,
        };
        let processes = common.processes(cores);
        let seat = Seat { port: 2, cores, index: 0, processes, is_running: false };
        common.config(seat).map(|config| config.fixed + &config.reloadable)
    }

    #[test]
    fn pools_are_sized_by_cores_within_the_servers_connections() {
        for (slots, cores, size) in [("1000", 16, 48), ("1000", 1, 4), ("100", 16, 12)] {
            let text = config(&[("max_connections", slots)], cores).unwrap();
            let expected = format!("default_pool_size = {size}\nmax_db_connections = 0\n");
            assert!(text.contains(&expected), "{text}");
        }
    }

    #[test]
    fn a_large_node_shares_its_port_and_its_connections_among_processes() {
        for (slots, cores, processes, size) in
            [("4000", 64, 4, 64), ("4000", 17, 2, 25), ("100", 64, 3, 4)]
        {
            let text =
                config(&[("max_connections", slots), ("listen_addresses", "*")], cores).unwrap();
            assert!(text.contains(&format!("{ONE_OF}{processes}\nso_reuseport = 1\n")), "{text}");
            assert!(text.contains(&format!("default_pool_size = {size}\n")), "{text}");
        }
        assert!(!config(&[("listen_addresses", "*")], 16).unwrap().contains("so_reuseport"));
        assert!(!config(&[], 64).unwrap().contains("so_reuseport"));
    }

    #[test]
    fn tls_is_no_weaker_than_the_engines() {
        let tls = [
            ("ssl", "on"),
            ("ssl_min_protocol_version", "TLSv1.3"),
            ("data_directory", "/data"),
            ("ssl_key_file", "server.key"),
            ("ssl_cert_file", "/etc/server.crt"),
        ];
        let text = config(&tls, 1).unwrap();
        assert!(text.contains("key_file = /data/server.key\nclient_tls_protocols = tlsv1.3\n"));
        assert!(text.contains("client_tls_ca_file = /etc/server.crt\n"));
        assert!(config(&[("ssl", "on"), ("ssl_passphrase_command", "ask")], 1).is_err());
    }

    #[test]
    fn a_value_cannot_add_a_line() {
        let refusal = config(&[("unix_socket_group", "x\nauth_type = any")], 1).unwrap_err();
        assert!(refusal.to_string().contains("unix_socket_group"));
    }
}
