//! Short SQL sessions over the server's Unix socket.

use std::path::PathBuf;
use std::time::Duration;

use postgres::error::SqlState;
use postgres::{Client, Config, NoTls};

use crate::account::Account;
use crate::discover::Postmaster;
use crate::{Error, Result};

/// The `application_name` of our own sessions.
pub const APPLICATION: &str = "numasteer";

/// Nothing we run may hold a lock or a session for long, or resolve a name that a user defined.
const SESSION_OPTIONS: &str = "-c search_path=pg_catalog -c statement_timeout=4s -c lock_timeout=1s \
     -c idle_in_transaction_session_timeout=4s -c idle_session_timeout=4s -c jit=off";

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub socket_dir: PathBuf,
    pub port: u16,
    pub role: String,
    /// Who the server sees at the other end of the socket.
    pub account: Account,
}

impl Postmaster {
    /// Its local socket, as its owner.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint {
            socket_dir: self.socket_dir.clone(),
            port: self.port,
            role: self.owner.name.clone(),
            account: self.owner.clone(),
        }
    }
}

impl Endpoint {
    /// The same server as another role, if one is given.
    pub fn with_role(self, role: Option<&str>) -> Self {
        Self { role: role.map_or(self.role, String::from), ..self }
    }

    /// The server ends a session that idles, or runs one statement, for 4 seconds; a caller
    /// that needs longer sets `statement_timeout` and `idle_session_timeout` itself.
    pub fn connect(&self, database: &str) -> Result<Client> {
        if !self.socket_dir.is_absolute() {
            return Err(Error::Refused("the server has no Unix socket in the file system".into()));
        }
        let mut config = Config::new();
        config.host_path(&self.socket_dir).port(self.port).user(&self.role).dbname(database);
        config.application_name(APPLICATION).options(SESSION_OPTIONS);
        config.connect_timeout(Duration::from_secs(4));
        Ok(self.account.acting(|| config.connect(NoTls))??)
    }

    /// A session for questions about the whole cluster.
    pub fn connect_anywhere(&self) -> Result<Client> {
        match self.connect("postgres") {
            Err(Error::Sql(error)) if error.code() == Some(&SqlState::INVALID_CATALOG_NAME) => {
                self.connect("template1")
            }
            connected => connected,
        }
    }
}
