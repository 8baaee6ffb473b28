//! Short SQL sessions, wherever the owner's psql would get in without asking for a password.

mod endpoint;
pub mod listeners;
mod login;
mod pgpass;
mod policy_role;
mod quiet;
mod relay;
mod settings;
pub(crate) mod slots;
mod verbatim;

use std::ffi::OsString;

use numasteer_model::Pid;
use postgres::Client;

pub use self::endpoint::{APPLICATION, Endpoint};
use self::listeners::Address;
pub use self::login::Session;
pub use self::policy_role::policy_role;
use self::settings::Purpose;
pub use self::slots::Urgency;
pub(crate) use self::verbatim::Decoder;
pub use self::verbatim::Verbatim;
use crate::Result;

impl Endpoint {
    /// The same server as another role, if one is given.
    pub fn with_role(self, role: Option<&str>) -> Self {
        Self { role: role.map_or(self.role, String::from), ..self }
    }

    /// The server ends a session that idles, or runs one statement, for 4 seconds; a caller
    /// that needs longer calls [`be_patient`].
    pub fn connect(&self, database: &str) -> Result<Client> {
        self.connect_by_bytes(database.as_bytes())
    }

    pub(crate) fn connect_by_bytes(&self, database: &[u8]) -> Result<Client> {
        Ok(login::open(self, Some(database), Purpose::Work)?.client)
    }

    /// A session for questions about the whole cluster.
    pub fn connect_anywhere(&self) -> Result<Client> {
        Ok(login::open(self, None, Purpose::Work)?.client)
    }

    /// Like [`Self::connect_anywhere`], for one that polls. It stays out of the server's log.
    pub fn connect_to_watch(&self) -> Result<Client> {
        Ok(login::open(self, None, Purpose::Watch)?.client)
    }

    /// Like [`Self::connect_to_watch`], and it also ends if the server is frozen.
    pub fn connect_briefly(&self) -> Result<Client> {
        Ok(self.ask(None)?.client)
    }

    /// A session that shows the settings which bear on speed as the server has them.
    pub fn connect_to_read_settings(&self) -> Result<Client> {
        Ok(login::open(self, None, Purpose::ReadSettings)?.client)
    }

    /// The `PGHOST` by which PostgreSQL's programs get in; `None` if only we know the way.
    pub fn host_for_programs(&self) -> Result<Option<OsString>> {
        Ok(match self.ask(None)?.address {
            Address::Socket(path) if path.starts_with("/proc") => None,
            Address::Socket(path) => path.parent().map(Into::into),
            Address::Tcp(address) => Some(address.ip().to_string().into()),
        })
    }

    pub fn ask(&self, database: Option<&[u8]>) -> Result<Session> {
        login::open(self, database, Purpose::Question)
    }

    /// The server, where it stands in for a socket directory.
    pub fn named_process(&self) -> Option<Pid> {
        let first = self.socket_dir.strip_prefix("/proc").ok()?.iter().next()?;
        first.to_str()?.parse().ok().map(Pid)
    }
}

/// Lets a session idle for ever, and gives each statement `limit`, such as `10min`.
pub fn be_patient(client: &mut Client, limit: &str) -> Result<()> {
    let query = "SELECT set_config(name, value, false)
                   FROM (VALUES ('statement_timeout', $1), ('lock_timeout', '1min'),
                                ('idle_session_timeout', '0')) AS wanted (name, value)
                  WHERE current_setting(name, true) IS NOT NULL";
    client.execute(query, &[&limit])?;
    Ok(())
}
