//! What the server says about who may connect, and how.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use postgres::Client;

use crate::Result;

/// A password is withdrawn this long before it expires, which is longer than between two looks.
const PASSWORD_HOLDS: &str = "coalesce(rolvaliduntil > now() + interval '5 s', true)";

/// Cheap to ask for, and different whenever [`Facts`] may be.
#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    /// When the postmaster last read its configuration files, in microseconds since 1970.
    pub loaded_at: i64,
    pub hba_file: PathBuf,
    catalog_digest: Vec<u8>,
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// Those that may log in.
    pub roles: Vec<Role>,
    /// Those that take connections.
    pub databases: Vec<Database>,
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Role {
    pub name: String,
    pub superuser: bool,
    /// The stored form of its password, unless it has none or that has expired.
    pub secret: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Database {
    pub name: String,
    pub owner: String,
    /// The roles that may connect, in order; `None` for every role.
    pub only: Option<Vec<String>>,
}

impl Stamp {
    pub fn read(session: &mut Client) -> Result<Self> {
        let query = format!(
            "SELECT (extract(epoch FROM pg_conf_load_time()) * 1000000)::int8,
                    current_setting('hba_file'),
                    sha256(textsend(concat(
                        (SELECT array_agg((a, {PASSWORD_HOLDS})) FROM pg_authid a),
                        (SELECT array_agg(m) FROM pg_auth_members m),
                        (SELECT array_agg((datname, datdba, datallowconn, datconnlimit, datacl))
                           FROM pg_database))))"
        );
        let row = session.query_one(&query, &[])?;
        let hba_file: String = row.try_get(1)?;
        Ok(Self {
            loaded_at: row.try_get(0)?,
            hba_file: hba_file.into(),
            catalog_digest: row.try_get(2)?,
        })
    }
}

impl Facts {
    pub fn read(session: &mut Client) -> Result<Self> {
        let roles = format!(
            "SELECT rolname::text, CASE WHEN {PASSWORD_HOLDS} THEN rolpassword END, rolsuper
               FROM pg_authid WHERE rolcanlogin AND (rolsuper OR rolconnlimit <> 0) ORDER BY 1"
        );
        // A limit of -2 marks a database whose DROP was interrupted.
        let databases = "
            SELECT datname::text,
                   CASE WHEN datconnlimit = 0 OR NOT has_database_privilege('public', d.oid, 'CONNECT')
                   THEN ARRAY(SELECT rolname::text FROM pg_authid a WHERE rolcanlogin AND (rolsuper
                        OR datconnlimit <> 0 AND has_database_privilege(a.oid, d.oid, 'CONNECT')))
                   END,
                   pg_get_userbyid(datdba)::text
              FROM pg_database d WHERE datallowconn AND datconnlimit <> -2 ORDER BY 1";
        let settings = "
            SELECT name, setting FROM pg_settings WHERE name ~ '^(ssl|unix_socket_)' OR name IN
                   ('listen_addresses', 'data_directory', 'max_connections', 'log_connections')";
        let mut facts = Self::default();
        for row in session.query(&roles, &[])? {
            let (name, secret) = (row.try_get(0)?, row.try_get(1)?);
            facts.roles.push(Role { name, secret, superuser: row.try_get(2)? });
        }
        for row in session.query(databases, &[])? {
            let mut only: Option<Vec<String>> = row.try_get(1)?;
            only.iter_mut().for_each(|roles| roles.sort());
            facts.databases.push(Database { name: row.try_get(0)?, owner: row.try_get(2)?, only });
        }
        for row in session.query(settings, &[])? {
            facts.settings.insert(row.try_get(0)?, row.try_get(1)?);
        }
        Ok(facts)
    }

    /// Empty where this server has no such setting.
    pub fn setting(&self, name: &str) -> &str {
        self.settings.get(name).map_or("", String::as_str)
    }

    pub fn has_tls(&self) -> bool {
        self.setting("ssl") == "on"
    }

    pub fn listen_addresses(&self) -> impl Iterator<Item = &str> {
        let listed = self.setting("listen_addresses").split(',');
        listed.map(|address| address.trim().trim_matches('"')).filter(|address| !address.is_empty())
    }

    /// Where this host reaches the server over TCP, loopback for choice.
    pub fn tcp_address(&self) -> Option<IpAddr> {
        let reached_at = |address: &str| match address {
            "*" | "0.0.0.0" | "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
            "::" => Some(Ipv6Addr::LOCALHOST.into()),
            other => other.parse::<IpAddr>().ok(),
        };
        self.listen_addresses().filter_map(reached_at).min_by_key(|address| !address.is_loopback())
    }
}

impl Database {
    /// A superuser gets into every database, but one that is closed to the public is not for it.
    pub fn is_meant_for(&self, role: &Role) -> bool {
        self.only.is_none() || !role.superuser || role.name == self.owner
    }

    pub fn lets_in(&self, role: &Role) -> bool {
        self.only.as_ref().is_none_or(|roles| roles.binary_search(&role.name).is_ok())
    }
}
