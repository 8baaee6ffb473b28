//! A class, and who is in it.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::pattern::fits;
use super::{Catalog, Weight};
use crate::Bytes;
use crate::activity::{Kind, Session};
use crate::placement::Identity;

/// The processes of one kind that meet every condition. An empty list matches any name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Class {
    pub name: String,
    pub backend: BackendKind,
    pub databases: Vec<String>,
    /// A group role stands for its members.
    pub roles: Vec<String>,
    /// A `*` in one stands for any text.
    pub applications: Vec<String>,
    /// It matches only while a statement runs, and has run for this long.
    pub longer_than: Option<Duration>,
    pub weight: Weight,
    /// The most private memory that one of its sessions may hold.
    pub memory: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendKind {
    #[default]
    Client,
    /// A client, while it runs a `VACUUM`, `ANALYZE`, `CLUSTER`, `REINDEX` or `CREATE INDEX`.
    Maintenance,
    Autovacuum,
    Walsender,
    /// Background workers: those of logical replication and of extensions.
    Background,
}

impl BackendKind {
    /// `None` for the server's helpers, and for a parallel worker, which follows its leader.
    pub fn of(session: &Session) -> Option<Self> {
        match session.kind {
            Kind::Client if session.is_maintenance => Some(Self::Maintenance),
            Kind::Client => Some(Self::Client),
            Kind::Autovacuum => Some(Self::Autovacuum),
            Kind::Walsender => Some(Self::Walsender),
            Kind::Background => Some(Self::Background),
            _ => None,
        }
    }

    fn includes(self, other: Self) -> bool {
        self == other || (self, other) == (Self::Client, Self::Maintenance)
    }
}

impl Class {
    /// Whether it always has a process of that kind and those names, group roles aside.
    pub fn matches(&self, backend: BackendKind, identity: &Identity) -> bool {
        self.backend.includes(backend)
            && self.longer_than.is_none()
            && self.has_names(identity, None)
    }

    /// Whether it matches all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let covers = |ours: &[String], theirs: &[String], fits: fn(&str, &str) -> bool| {
            let is_ours = |name: &String| ours.iter().any(|our| fits(our, name));
            ours.is_empty() || !theirs.is_empty() && theirs.iter().all(is_ours)
        };
        self.backend.includes(other.backend)
            && self.longer_than <= other.longer_than
            && covers(&self.databases, &other.databases, str::eq)
            && covers(&self.roles, &other.roles, str::eq)
            && covers(&self.applications, &other.applications, fits)
    }

    fn has_names(&self, identity: &Identity, catalog: Option<&Catalog>) -> bool {
        let Identity { database, role, application } = identity;
        let is_in = |ours: &str, role: &str| {
            ours == role || catalog.is_some_and(|catalog| catalog.is_member(role, ours))
        };
        any_fits(&self.databases, database.as_deref(), str::eq)
            && any_fits(&self.roles, role.as_deref(), is_in)
            && any_fits(&self.applications, application.as_deref(), fits)
    }
}

fn any_fits(ours: &[String], name: Option<&str>, fits: impl Fn(&str, &str) -> bool) -> bool {
    ours.is_empty() || name.is_some_and(|name| ours.iter().any(|our| fits(our, name)))
}

/// The place of the first class that matches. For a parallel worker, ask about its leader.
pub fn classify(
    classes: &[Class],
    session: &Session,
    catalog: Option<&Catalog>,
    now: SystemTime,
) -> Option<usize> {
    let backend = BackendKind::of(session)?;
    let running_for = session.running_for(now);
    classes.iter().position(|class| {
        class.backend.includes(backend)
            && class.longer_than <= running_for
            && class.has_names(&session.identity, catalog)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Pid;
    use crate::activity::State;

    fn list(names: &[&str]) -> Vec<String> {
        names.iter().map(|name| (*name).into()).collect()
    }

    fn session(kind: Kind, names: [&str; 3]) -> Session {
        let [database, role, application] = names.map(|name| Some(name.into()));
        Session { identity: Identity { database, role, application }, ..Session::new(Pid(1), kind) }
    }

    #[test]
    fn the_first_class_with_the_kind_and_every_name_wins() {
        let classes = [
            Class {
                roles: list(&["bi", "ann"]),
                applications: list(&["psql"]),
                ..Class::default()
            },
            Class { databases: list(&["shop"]), ..Class::default() },
            Class { backend: BackendKind::Autovacuum, ..Class::default() },
        ];
        let of =
            |kind, names| classify(&classes, &session(kind, names), None, SystemTime::UNIX_EPOCH);
        assert_eq!(of(Kind::Client, ["shop", "ann", "psql"]), Some(0));
        assert_eq!(of(Kind::Client, ["shop", "ann", "web"]), Some(1));
        assert_eq!(of(Kind::Client, ["wiki", "ann", "web"]), None);
        assert_eq!(of(Kind::Autovacuum, ["shop", "", ""]), Some(2));
        assert_eq!(of(Kind::Checkpointer, ["shop", "ann", "psql"]), None);
    }

    #[test]
    fn a_long_statement_and_maintenance_are_in_their_classes_only_while_they_run() {
        let classes = [
            Class { backend: BackendKind::Maintenance, ..Class::default() },
            Class { longer_than: Some(Duration::from_secs(5)), ..Class::default() },
        ];
        let of = |state, is_maintenance, seconds| {
            let statement_start = Some(SystemTime::UNIX_EPOCH);
            let plain = session(Kind::Client, ["shop", "web", ""]);
            let session = Session { state, is_maintenance, statement_start, ..plain };
            classify(
                &classes,
                &session,
                None,
                SystemTime::UNIX_EPOCH + Duration::from_secs(seconds),
            )
        };
        assert_eq!(of(State::Active, false, 4), None);
        assert_eq!(of(State::Active, false, 5), Some(1));
        assert_eq!(of(State::IdleInTransaction, false, 9), None);
        assert_eq!(of(State::Active, true, 9), Some(0));
    }
}
