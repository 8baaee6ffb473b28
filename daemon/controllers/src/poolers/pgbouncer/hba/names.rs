//! The databases and roles that a line of pg_hba.conf is about.

use std::collections::BTreeSet;

use bstr::BString;

use super::records::Token;
use crate::poolers::pgbouncer::facts::{Facts, Role};

#[derive(Clone, Debug, PartialEq)]
pub struct Scope {
    databases: Vec<Name>,
    roles: Vec<Name>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    No,
    Maybe,
    Yes,
}

#[derive(Clone, Debug, PartialEq)]
enum Name {
    All,
    Exactly(BString),
    SameUser,
    SameRole,
    MemberOf(BString),
    /// The ASCII names that a regular expression matches.
    Matched(BTreeSet<BString>),
    Unknown,
}

impl Scope {
    pub fn everyone() -> Self {
        Self { databases: vec![Name::All], roles: vec![Name::All] }
    }

    /// `None` for a line about physical replication alone.
    pub fn read(
        databases: &[Token],
        roles: &[Token],
        facts: &Facts,
        gaps: &mut Vec<String>,
    ) -> Option<Self> {
        let database = |token: &Token| match () {
            () if token.is("sameuser") => Name::SameUser,
            () if token.is("samerole") || token.is("samegroup") => Name::SameRole,
            () => Name::read(token, facts, gaps),
        };
        let databases: Vec<Name> =
            databases.iter().filter(|it| !it.is("replication")).map(database).collect();
        if databases.is_empty() {
            return None;
        }
        let role = |token: &Token| match token.after(b'+') {
            Some(group) => Name::MemberOf(group.into()),
            None => Name::read(token, facts, gaps),
        };
        Some(Self { databases, roles: roles.iter().map(role).collect() })
    }

    pub fn fit(&self, database: &[u8], role: &Role) -> Fit {
        let best = |names: &[Name], name| {
            names.iter().map(|it| it.fit(name, role)).max().unwrap_or(Fit::No)
        };
        best(&self.databases, database).min(best(&self.roles, &role.name))
    }
}

impl Name {
    fn read(token: &Token, facts: &Facts, gaps: &mut Vec<String>) -> Self {
        let name = match token.pattern(facts.major) {
            Some(pattern) => {
                facts.matches.get(pattern).cloned().map_or(Self::Unknown, Self::Matched)
            }
            None if token.list().is_some() => Self::Unknown,
            None if token.is("all") => Self::All,
            None => Self::Exactly(token.text.clone()),
        };
        gaps.extend((name == Self::Unknown).then(|| format!("`{}`", token.text)));
        name
    }

    fn fit(&self, name: &[u8], role: &Role) -> Fit {
        let fits = match self {
            Self::All => true,
            Self::Exactly(listed) => listed == name,
            Self::SameUser => role.name == name,
            Self::SameRole => role.groups.contains(name),
            Self::MemberOf(group) => role.groups.contains(group),
            // At login the server has no encoding yet, so SQL cannot say how it reads other names.
            Self::Matched(names) if name.is_ascii() => names.contains(name),
            Self::Matched(_) | Self::Unknown => return Fit::Maybe,
        };
        if fits { Fit::Yes } else { Fit::No }
    }
}
