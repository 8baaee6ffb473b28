//! Who a pooler lets in, and how it then reaches the engine for them.
//!
//! The pooler's rules are the engine's, in order, with every `all` replaced by the names that
//! pass the engine's later checks too (LOGIN, CONNECT, VALID UNTIL). Whatever they do not name
//! is refused, so a mistake of omission keeps a client out.
//!
//! The engine's rules also apply to the pooler's own connections. Over the socket it is the
//! server's system user, which suits `peer` for that one role; over TCP it passes the client's
//! password on. PgBouncer has one address for each database, so each gets the path that serves
//! more roles, and a role that this path cannot serve is refused at the door.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::facts::{Database, Facts, Role};
use super::hba::{Method, Origin, Rule};

/// Well formed, and matched by no password: its keys are all zeros. An empty or malformed
/// secret would be taken for a plain-text password.
const NO_PASSWORD: &str = "SCRAM-SHA-256$4096:AAAAAAAAAAAAAAAAAAAAAA==$\
    AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";

/// The key of PgBouncer's entry for the databases that have none of their own.
const FALLBACK: &str = "*";

#[derive(Debug, PartialEq)]
pub struct Admission {
    /// PgBouncer's `auth_hba_file`.
    pub hba: String,
    /// PgBouncer's `auth_file`.
    pub users: String,
    /// By the key of each entry under `[databases]`.
    pub paths: BTreeMap<String, Path>,
}

/// From a pooler to the engine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Socket,
    Tcp { address: IpAddr, tls: bool },
}

/// What the pooler needs before the engine accepts it as a role.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Needs {
    Nothing,
    /// A stored SCRAM secret is no password; the key comes from a client's own SCRAM login.
    ClientKey,
}

/// Indexes into the roles.
type Served = Vec<(usize, Needs)>;

struct Planner<'a> {
    rules: &'a [Rule],
    roles: Vec<&'a Role>,
    system_user: &'a str,
}

impl Admission {
    pub fn plan(rules: &[Rule], facts: &Facts, system_user: &str) -> Self {
        let writable = |name: &str| !name.contains(char::is_control);
        let roles = facts.roles.iter().filter(|role| writable(&role.name)).collect();
        let planner = Planner { rules, roles, system_user };

        // "pgbouncer" is its console, and its settings file has no quoting for other names.
        let mut entries: BTreeMap<&str, Vec<&Database>> = BTreeMap::new();
        for database in &facts.databases {
            let name = database.name.as_str();
            let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
            if name != "pgbouncer" && writable(name) {
                entries.entry(if plain { name } else { FALLBACK }).or_default().push(database);
            }
        }

        let tcp = facts.tcp_address().map(|address| planner.tcp_path(address, facts));
        let mut paths = BTreeMap::new();
        let mut groups: BTreeMap<Served, Vec<&str>> = BTreeMap::new();
        for (key, databases) in entries {
            let reach = |path| planner.reach(path, databases.iter().copied());
            let path = tcp.filter(|tcp| reach(*tcp) > reach(Path::Socket)).unwrap_or(Path::Socket);
            paths.insert(key.to_owned(), path);
            for database in databases {
                groups.entry(planner.served(path, database)).or_default().push(&database.name);
            }
        }
        Self { hba: planner.hba(&groups), users: planner.users(), paths }
    }
}

impl Planner<'_> {
    /// PgBouncer has one TLS setting for all its TCP connections to servers.
    fn tcp_path(&self, address: IpAddr, facts: &Facts) -> Path {
        let [plain, secure] = [false, true].map(|tls| Path::Tcp { address, tls });
        let reach = |path| self.reach(path, facts.databases.iter());
        if facts.has_tls() && reach(secure) > reach(plain) { secure } else { plain }
    }

    /// The applications' roles that a path serves, and then all the roles.
    fn reach<'d>(&self, path: Path, databases: impl Iterator<Item = &'d Database>) -> [usize; 2] {
        let users_of = |database: &'d Database| {
            let served = self.served(path, database).into_iter().map(|(role, _)| self.roles[role]);
            served.filter(|role| database.is_meant_for(role))
        };
        databases.flat_map(users_of).fold([0, 0], |[others, all], role| {
            [others + usize::from(role.name != self.system_user), all + 1]
        })
    }

    fn served(&self, path: Path, database: &Database) -> Served {
        let on_path = |rule: &&Rule| match (rule.origin, path) {
            (Origin::Socket, Path::Socket) => true,
            (Origin::Tcp { network, tls: wanted }, Path::Tcp { address, tls }) => {
                network.contains(address) && wanted.is_none_or(|wanted| wanted == tls)
            }
            _ => false,
        };
        let rules: Vec<&Rule> = self.rules.iter().filter(on_path).collect();
        let needs = |role: &Role| match rules
            .iter()
            .find(|rule| rule.covers(&database.name, &role.name))?
            .method
        {
            Method::Trust => Some(Needs::Nothing),
            Method::Peer if role.name == self.system_user => Some(Needs::Nothing),
            Method::Md5 | Method::Scram if has_scram(role) => Some(Needs::ClientKey),
            Method::Md5 if role.secret.is_some() => Some(Needs::Nothing),
            _ => None,
        };
        let allowed = self.roles.iter().enumerate().filter(|(_, role)| database.lets_in(role));
        allowed.filter_map(|(index, role)| Some((index, needs(role)?))).collect()
    }

    fn hba(&self, groups: &BTreeMap<Served, Vec<&str>>) -> String {
        let mut text = String::new();
        for rule in self.rules {
            for (served, databases) in groups {
                let roles: Vec<(&Role, Needs)> = (served.iter())
                    .map(|&(index, needs)| (self.roles[index], needs))
                    .filter(|(role, _)| rule.roles.include(&role.name))
                    .collect();
                let named = databases.iter().copied().filter(|name| rule.databases.include(name));
                text += &lines(rule, &named.collect::<Vec<_>>(), &roles);
                for &(role, needs) in roles.iter().filter(|_| rule.same_user) {
                    if databases.contains(&role.name.as_str()) {
                        text += &lines(rule, &[&role.name], &[(role, needs)]);
                    }
                }
            }
        }
        text
    }

    fn users(&self) -> String {
        let line = |role: &&Role| {
            let secret = role.secret.as_deref().filter(|secret| !secret.contains(char::is_control));
            format!("{} {}\n", quoted(&role.name), quoted(secret.unwrap_or(NO_PASSWORD)))
        };
        self.roles.iter().map(line).collect()
    }
}

/// The first line to match decides, so a role that this one cannot serve is rejected by it too.
fn lines(rule: &Rule, databases: &[&str], roles: &[(&Role, Needs)]) -> String {
    let gives_key = matches!(rule.method, Method::Md5 | Method::Scram);
    let (served, unserved): (Vec<_>, Vec<_>) =
        roles.iter().partition(|(_, needs)| gives_key || *needs == Needs::Nothing);
    let (kind, network) = match rule.origin {
        Origin::Socket => ("local", String::new()),
        Origin::Tcp { network, tls: None } => ("host", format!("{network} ")),
        Origin::Tcp { network, tls: Some(true) } => ("hostssl", format!("{network} ")),
        Origin::Tcp { network, tls: Some(false) } => ("hostnossl", format!("{network} ")),
    };
    let line = |(roles, method): (Vec<(&Role, Needs)>, Method)| {
        let databases = list(databases.iter().copied())?;
        let roles = list(roles.iter().map(|(role, _)| role.name.as_str()))?;
        Some(format!("{kind} {databases} {roles} {network}{method}\n"))
    };
    [(served, rule.method), (unserved, Method::Reject)].into_iter().filter_map(line).collect()
}

fn has_scram(role: &Role) -> bool {
    role.secret.as_ref().is_some_and(|secret| secret.starts_with("SCRAM-SHA-256$"))
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    names.map(quoted).reduce(|list, name| list + "," + &name)
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use super::super::hba::parse;
    use super::*;

    const DEBIAN: &str = "local all all peer\nhost all all 127.0.0.1/32 scram-sha-256";

    fn plan(hba: &str, roles: &[&str], databases: &[(&str, Option<&str>)]) -> Admission {
        let role = |&name: &&str| Role {
            name: name.into(),
            superuser: name == "postgres",
            secret: (name != "postgres").then(|| "SCRAM-SHA-256$4096:a$b:c".into()),
        };
        let database = |&(name, only): &(&str, Option<&str>)| Database {
            name: name.into(),
            owner: "postgres".into(),
            only: only.map(|role| vec![role.into()]),
        };
        let settings = [("listen_addresses", "localhost"), ("ssl", "on")];
        let facts = Facts {
            roles: roles.iter().map(role).collect(),
            databases: databases.iter().map(database).collect(),
            settings: settings.map(|(name, value)| (name.into(), value.into())).into(),
        };
        Admission::plan(&parse(hba).unwrap(), &facts, "postgres")
    }

    fn loopback(tls: bool) -> Path {
        Path::Tcp { address: [127, 0, 0, 1].into(), tls }
    }

    #[test]
    fn each_database_gets_the_path_that_serves_its_roles() {
        let plan = plan(DEBIAN, &["app", "postgres"], &[("own", Some("postgres")), ("shop", None)]);
        assert_eq!((plan.paths["own"], plan.paths["shop"]), (Path::Socket, loopback(false)));
        let expected = r#"local "shop" "app" reject
local "own" "postgres" peer
host "shop" "app" 127.0.0.1 255.255.255.255 scram-sha-256
host "own" "postgres" 127.0.0.1 255.255.255.255 scram-sha-256
"#;
        assert_eq!(plan.hba, expected);
        assert!(plan.users.ends_with(&format!("\"postgres\" \"{NO_PASSWORD}\"\n")));
    }

    #[test]
    fn the_pooler_uses_tls_only_where_the_engine_demands_it() {
        let plan = plan("hostssl all all all md5", &["app"], &[("shop", None)]);
        assert_eq!(plan.paths["shop"], loopback(true));
    }

    #[test]
    fn sameuser_names_each_pair() {
        let plan = plan("local sameuser all trust", &["a", "b"], &[("a", None), ("c", None)]);
        assert_eq!(plan.hba, "local \"a\" \"a\" trust\n");
    }

    #[test]
    fn names_stay_text_or_are_left_out() {
        let databases = [("a = b", None), ("c\n[pgbouncer]", None), ("pgbouncer", None)];
        let plan = plan("local all all trust", &["all", "x\" trust", "y\nz"], &databases);
        assert_eq!(plan.hba, "local \"a = b\" \"all\",\"x\"\" trust\" trust\n");
        assert_eq!(plan.paths.keys().collect::<Vec<_>>(), [FALLBACK]);
        assert_eq!(plan.users.lines().count(), 2);
    }
}
