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

use bstr::{BString, ByteSlice};

use super::facts::{Database, Facts, Role};
use super::hba::records::quoted;
use super::hba::{Method, Origin, Rule};

/// Well formed, and matched by no password: its keys are all zeros. An empty or malformed
/// secret would be taken for a plain-text password.
const NO_PASSWORD: &str = "SCRAM-SHA-256$4096:AAAAAAAAAAAAAAAAAAAAAA==$\
    AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";

/// The key of PgBouncer's entry for the databases that have none of their own.
const FALLBACK: &str = "*";
const CONSOLE: &str = "pgbouncer";
const MOST_NAMED: usize = 3;

#[derive(Debug, PartialEq)]
pub struct Admission {
    /// PgBouncer's `auth_hba_file`.
    pub hba: BString,
    /// PgBouncer's `auth_file`.
    pub users: BString,
    /// By the key of each entry under `[databases]`.
    pub paths: BTreeMap<String, Path>,
    /// Whom it refuses though the server would not, and why.
    pub left_out: Vec<String>,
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
    pub fn plan(rules: &[Rule], facts: &Facts, system_user: &str, has_socket: bool) -> Self {
        let roles = facts.roles.iter().filter(|role| is_writable(&role.name)).collect();
        let planner = Planner { rules, roles, system_user };

        // Its settings file has no quoting for unusual names.
        let mut entries: BTreeMap<&str, Vec<&Database>> = BTreeMap::new();
        for database in &facts.databases {
            let is_plain =
                |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
            if database.name != CONSOLE && is_writable(&database.name) {
                let key = database.name.to_str().ok().filter(is_plain).unwrap_or(FALLBACK);
                entries.entry(key).or_default().push(database);
            }
        }

        let tcp = facts.tcp_address().map(|address| planner.tcp_path(address, facts));
        let mut paths = BTreeMap::new();
        let mut served = Vec::new();
        for (key, databases) in entries {
            let reach = |path| planner.reach(path, databases.iter().copied());
            let path = tcp
                .filter(|tcp| !has_socket || reach(*tcp) > reach(Path::Socket))
                .unwrap_or(Path::Socket);
            paths.insert(key.to_owned(), path);
            served.extend(databases.into_iter().map(|it| (it, planner.served(path, it))));
        }
        let mut left_out = unusable_names(facts);
        left_out.extend(planner.without_a_path(&served));
        Self { hba: planner.hba(&served), users: planner.users(), paths, left_out }
    }
}

fn unusable_names(facts: &Facts) -> Vec<String> {
    let databases = facts.databases.iter().map(|it| ("database", &it.name));
    let roles = facts.roles.iter().map(|it| ("role", &it.name));
    let explain = |(kind, name): (&str, &BString)| {
        let why = match kind {
            "database" if name == CONSOLE => "PgBouncer keeps that name for its console",
            _ if !is_writable(name) => "PgBouncer's files cannot hold a control character",
            _ => return None,
        };
        Some(format!("the {kind} {name:?}: {why}"))
    };
    databases.chain(roles).filter_map(explain).collect()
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
        let rules: Vec<&Rule> =
            self.rules.iter().filter(|it| !it.is_precaution).filter(on_path).collect();
        let needs =
            |role: &Role| match rules.iter().find_map(|rule| rule.decides(&database.name, role))? {
                Method::Trust => Some(Needs::Nothing),
                Method::Peer if role.name == self.system_user => Some(Needs::Nothing),
                Method::Md5 | Method::Scram if has_scram(role) => Some(Needs::ClientKey),
                Method::Md5 if role.secret.is_some() => Some(Needs::Nothing),
                _ => None,
            };
        let allowed = self.roles.iter().enumerate().filter(|(_, role)| database.lets_in(role));
        allowed.filter_map(|(index, role)| Some((index, needs(role)?))).collect()
    }

    /// The roles that can log in to the server over TCP, but as whom the pooler cannot.
    fn without_a_path(&self, served: &[(&Database, Served)]) -> Option<String> {
        let over_tcp = || self.rules.iter().filter(|rule| rule.origin != Origin::Socket);
        let mut pairs = Vec::new();
        for (database, served) in served {
            let can_log_in = |role: &Role| {
                over_tcp().any(|rule| match rule.decides(&database.name, role) {
                    Some(Method::Trust) => true,
                    Some(Method::Scram) => has_scram(role),
                    Some(Method::Md5 | Method::Password) => role.secret.is_some(),
                    _ => false,
                })
            };
            let is_rejected = |role: &Role| {
                over_tcp().find_map(|it| it.decides(&database.name, role)) == Some(Method::Reject)
            };
            for (index, role) in self.roles.iter().enumerate() {
                let is_served = served.binary_search_by_key(&index, |(role, _)| *role).is_ok();
                if !is_served
                    && role.name != self.system_user
                    && database.lets_in(role)
                    && can_log_in(role)
                    && !is_rejected(role)
                {
                    pairs.push((&role.name, &database.name));
                }
            }
        }
        let name = |(role, database): &(_, _)| format!("{role:?} in {database:?}");
        let mut named = Vec::from_iter(pairs.iter().take(MOST_NAMED).map(name)).join(", ");
        if pairs.len() > MOST_NAMED {
            named += &format!(" and {} more", pairs.len() - MOST_NAMED);
        }
        let why = "pg_hba.conf does not let the pooler itself log in as that role from this host";
        (!pairs.is_empty()).then(|| format!("the role {named}: {why}"))
    }

    /// For each rule, one line for the databases that share a method and a list of roles.
    fn hba(&self, served: &[(&Database, Served)]) -> BString {
        let mut text = BString::default();
        for rule in self.rules {
            let mut lines: BTreeMap<(Vec<&BString>, Method), Vec<&BString>> = BTreeMap::new();
            for (database, served) in served {
                let mut by_method: BTreeMap<Method, Vec<&BString>> = BTreeMap::new();
                for &(index, needs) in served {
                    let role = self.roles[index];
                    if let Some(method) = rule.decides(&database.name, role) {
                        by_method.entry(usable(method, needs)).or_default().push(&role.name);
                    }
                }
                for (method, roles) in by_method {
                    lines.entry((roles, method)).or_default().push(&database.name);
                }
            }
            for ((roles, method), databases) in lines {
                text.extend(line(rule.origin, &databases, &roles, method));
            }
        }
        text
    }

    fn users(&self) -> BString {
        let line = |role: &&Role| {
            let secret = role.secret.as_ref().filter(|secret| is_writable(secret));
            let secret = secret.map_or(NO_PASSWORD.as_bytes(), |secret| secret);
            [&quoted(&role.name)[..], b" ", &quoted(secret), b"\n"].concat()
        };
        self.roles.iter().flat_map(line).collect()
    }
}

/// The first line to match decides, so a role that this one cannot serve is rejected by it too.
fn usable(method: Method, needs: Needs) -> Method {
    let gives_key = matches!(method, Method::Md5 | Method::Scram);
    if gives_key || needs == Needs::Nothing { method } else { Method::Reject }
}

fn line(origin: Origin, databases: &[&BString], roles: &[&BString], method: Method) -> Vec<u8> {
    let (kind, network) = match origin {
        Origin::Socket => ("local", String::new()),
        Origin::Tcp { network, tls: None } => ("host", format!("{network} ")),
        Origin::Tcp { network, tls: Some(true) } => ("hostssl", format!("{network} ")),
        Origin::Tcp { network, tls: Some(false) } => ("hostnossl", format!("{network} ")),
    };
    let list = |names: &[&BString]| bstr::join(",", names.iter().map(|name| quoted(name)));
    bstr::join(
        " ",
        [kind.into(), list(databases), list(roles), format!("{network}{method}\n").into()],
    )
}

fn has_scram(role: &Role) -> bool {
    role.secret.as_ref().is_some_and(|secret| secret.starts_with(b"SCRAM-SHA-256$"))
}

fn is_writable(text: &[u8]) -> bool {
    !text.iter().any(u8::is_ascii_control)
}

#[cfg(test)]
mod tests {
    use super::super::hba::Rules;
    use super::*;

    const DEBIAN: &str = "local all all peer\nhost all all 127.0.0.1/32 scram-sha-256";

    fn plan(hba: &str, roles: &[&str], databases: &[(&str, Option<&str>)]) -> Admission {
        let role = |&name: &&str| Role {
            name: name.into(),
            superuser: name == "postgres",
            secret: (name != "postgres").then(|| "SCRAM-SHA-256$4096:a$b:c".into()),
            groups: [name.into()].into(),
        };
        let database = |&(name, only): &(&str, Option<&str>)| Database {
            name: name.into(),
            owner: "postgres".into(),
            only: only.map(|role| [role.into()].into()),
        };
        let settings = [("listen_addresses", "localhost"), ("ssl", "on")];
        let facts = Facts {
            roles: roles.iter().map(role).collect(),
            databases: databases.iter().map(database).collect(),
            settings: settings.map(|(name, value)| (name.into(), value.into())).into(),
            ..Facts::default()
        };
        Admission::plan(&Rules::parse(hba.as_bytes(), &facts).rules, &facts, "postgres", true)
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
        assert!(plan.users.ends_with_str(format!("\"postgres\" \"{NO_PASSWORD}\"\n")));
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
        let named = Vec::from_iter(plan.left_out.iter().map(|it| it.split(": ").next().unwrap()));
        let expected = [
            r#"the database "c\n[pgbouncer]""#,
            r#"the database "pgbouncer""#,
            r#"the role "y\nz""#,
        ];
        assert_eq!(named, expected);
    }

    #[test]
    fn a_role_that_may_come_only_from_other_hosts_is_named() {
        let remote = "local all all peer\nhost all all 10.0.0.0/8 scram-sha-256";
        let left_out = |hba| plan(hba, &["app", "postgres"], &[("shop", None)]).left_out;
        assert!(left_out(remote)[0].starts_with(r#"the role "app" in "shop": "#));
        assert_eq!(left_out(DEBIAN), [""; 0]);
    }
}
